//! Compares our encoder and decoder with the tokenizers crate, which processes the whole text at once.

use rand::prelude::*;
use serde_json::{Value, json};
use tokenizers::{Model, NormalizedString, Normalizer, OffsetType, PreTokenizedString, PreTokenizer};

use super::Tokenizer;
use super::encoder::WINDOW;
use super::stages::BYTES_TO_UNICODE;
use super::tokenizer_json::{self, QWEN2_SPLIT_REGEX, QWEN3_5_SPLIT_REGEX, byte_level, byte_level_words, replace};
use crate::budget::{Account, Budget, BudgetError};

#[rustfmt::skip]
const FRAGMENTS: [&str; 48] = [
    "a", "b", "c", "ab", "abc", "A", "the", " the", "'s", "'LL", " ", " ", "  ", "\n", "\r\n", "\t", "\u{a0}", "1",
    "23", "٣", ".", "!?", "_", "▁", "é", "e\u{301}", "\u{301}", "\u{323}", "\u{344}", "\u{212b}", "\u{1100}",
    "\u{1161}", "\u{11a8}", "가", "ｶ", "\u{ff9e}", "ﬁ", "İ", "東京", "🦜", "<|im_end|>", "<think>", "<l>", "<r>",
    "<n>", "<n>>", "cab", "<",
];

fn random_text(rng: &mut StdRng) -> String {
    // Using only a few kinds of fragment produces long words and long runs.
    let count = *[2, 4, FRAGMENTS.len()].choose(rng).unwrap();
    let kinds: Vec<_> = FRAGMENTS.choose_multiple(rng, count).collect();
    (0..rng.random_range(0..60))
        .map(|_| kinds.choose(rng).unwrap().repeat(*[1, 1, 1, 2, 9].choose(rng).unwrap()))
        .collect()
}

/// A BPE model with random merges of a few symbols. They are shuffled into an order that training would never produce,
/// so that overlapping windows often disagree.
fn random_model(rng: &mut StdRng, is_byte_level: bool) -> Value {
    let mut mergeable = Vec::from(["a", "b", "c", "1", if is_byte_level { "Ġ" } else { "▁" }].map(String::from));
    let mut tokens = match is_byte_level {
        // One byte has no token, as in SmolLM's vocabulary.
        true => BYTES_TO_UNICODE.iter().filter(|&token| token != "_").cloned().collect(),
        false => (0..=255).map(|byte| format!("<0x{byte:02X}>")).chain(mergeable.clone()).collect::<Vec<_>>(),
    };
    let mut merges = Vec::new();
    while merges.len() < 60 {
        let pair = [(); 2].map(|()| mergeable.choose(rng).unwrap().clone());
        if pair.concat().chars().count() <= 5 && !merges.contains(&pair) {
            mergeable.push(pair.concat());
            tokens.extend(Some(pair.concat()).filter(|token| !tokens.contains(token)));
            merges.push(pair);
        }
    }
    merges.shuffle(rng);
    let vocab: Value = tokens.into_iter().zip(0..).collect();
    json!({
        "type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": !is_byte_level,
        "ignore_merges": rng.random_bool(0.2),
    })
}

fn random_tokenizer(rng: &mut StdRng) -> Value {
    let is_byte_level = rng.random_bool(0.6);
    let kind = |name: &str| json!({ "type": name });
    let strip = json!({ "type": "Strip", "strip_left": true, "strip_right": true });
    let squeeze = json!({ "type": "Replace", "pattern": { "Regex": " {2,}" }, "content": " " });
    let prepend = json!({ "type": "Prepend", "prepend": "▁" });
    let mut normalizers = ["NFC", "NFC", "NFD", "NFKC", "NFKD", "Lowercase"].map(kind).to_vec();
    normalizers.extend([strip, squeeze, prepend, replace(" ", "▁")]);
    let count = rng.random_range(0..3);
    let normalizers: Vec<_> = normalizers.choose_multiple(rng, count).collect();

    let patterns = [r"\p{N}{1,3}", r" ?\p{L}++|\s+(?!\S)", r"(?<=a)b+", "b*", r"[.!]|\s+(?!\S)|\s+", QWEN2_SPLIT_REGEX];
    let behaviors = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"];
    let pattern = json!({ "Regex": patterns.choose(rng) });
    let (behavior, invert) = (behaviors.choose(rng), rng.random_bool(0.5));
    let first = [
        json!({ "type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert }),
        json!({ "type": "Digits", "individual_digits": rng.random_bool(0.5) }),
        json!({ "type": "Punctuation", "behavior": "Contiguous" }),
    ];
    let (adds_space, splits, scheme) = (rng.random(), rng.random(), ["first", "always", "never"].choose(rng));
    let last = match is_byte_level {
        true => vec![byte_level(splits, adds_space), byte_level_words(QWEN3_5_SPLIT_REGEX, adds_space)],
        false => vec![json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": splits })],
    };
    let pre_tokenizers = [first.choose(rng).filter(|_| rng.random()), last.choose(rng)];

    let added = ["<|im_end|>", "<think>", "<l>", "<r>", "<n>", "<n>>", "cab", "é"].map(|content| {
        json!({
            "id": 0, "content": content, "special": content.len() != 3, "single_word": content == "cab",
            "lstrip": content == "<l>", "rstrip": content == "<r>", "normalized": content.len() < 5 && rng.random(),
        })
    });
    let pre_tokenizers = Vec::from_iter(pre_tokenizers.into_iter().flatten());
    let decoder =
        if is_byte_level { byte_level(false, false) } else { tokenizer_json::sentence_piece_decoder(adds_space) };
    json!({
        "added_tokens": added, "model": random_model(rng, is_byte_level),
        "normalizer": { "type": "Sequence", "normalizers": normalizers },
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": pre_tokenizers },
        "post_processor": { "type": "BertProcessing", "cls": ["a", 1], "sep": ["b", 2] },
        "decoder": decoder,
    })
}

fn fixture(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(format!("tests/fixtures/{name}/tokenizer.json")).unwrap()).unwrap()
}

fn load_with_reference(file: &Value) -> (Tokenizer, tokenizers::Tokenizer) {
    let json = file.to_string();
    (Tokenizer::from_json(json.as_bytes()).unwrap(), tokenizers::Tokenizer::from_bytes(json).unwrap())
}

/// Encodes `text` with the tokenizers crate, but without matching added tokens.
fn encode_plain(reference: &tokenizers::Tokenizer, text: &str) -> Vec<u32> {
    let mut normalized = NormalizedString::from(text);
    reference.get_normalizer().map(|stage| stage.normalize(&mut normalized)).transpose().unwrap();
    let mut pieces = PreTokenizedString::from(normalized);
    reference.get_pre_tokenizer().map(|stage| stage.pre_tokenize(&mut pieces)).transpose().unwrap();
    pieces.tokenize(|piece| reference.get_model().tokenize(piece.get())).unwrap();
    pieces.into_encoding(None, 0, OffsetType::None).unwrap().get_ids().to_vec()
}

#[test]
fn encoding_and_decoding_match_the_tokenizers_crate_at_any_window_size() {
    for seed in 0..150 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let file = ["llama", "qwen3"].get(seed as usize).map_or_else(|| random_tokenizer(rng), |name| fixture(name));
        let (mut tokenizer, reference) = load_with_reference(&file);
        for _ in 0..30 {
            let (text, adds_special, window) = (random_text(rng), rng.random(), rng.random_range(1..40));
            let case =
                format!("seed {seed}, window {window}: {text:?} {} {}", file["normalizer"], file["pre_tokenizer"]);
            tokenizer.encoder.window = window;
            let expected = reference.encode(&text[..], adds_special).unwrap();
            assert_eq!(tokenizer.encode(&text, adds_special).unwrap(), expected.get_ids(), "{case}");
            let encoded = tokenizer.encode_with_offsets(&text, adds_special).unwrap();
            assert_eq!(encoded.ids, expected.get_ids(), "{case}");
            tokenizer.encoder.window = WINDOW;
            assert_eq!(encoded.offsets, tokenizer.encode_with_offsets(&text, adds_special).unwrap().offsets, "{case}");

            let mut ids = encoded.ids;
            ids.extend((0..9).map(|_| rng.random_range(0..tokenizer.vocab_size() as u32 + 2)));
            ids.rotate_right(rng.random_range(0..3));
            assert_eq!(
                tokenizer.decode(&ids, adds_special).unwrap(),
                reference.decode(&ids, adds_special).unwrap(),
                "{case}"
            );
        }
    }
}

/// The pipelines of Qwen and Llama 2. Each has one added token that is matched before normalization and one that is
/// matched after it.
fn common_tokenizers(rng: &mut StdRng) -> Vec<Value> {
    let mut qwen = fixture("qwen3");
    (qwen["normalizer"], qwen["pre_tokenizer"]) =
        (json!({ "type": "NFC" }), byte_level_words(QWEN2_SPLIT_REGEX, false));
    let prepend = json!({ "type": "Prepend", "prepend": "▁" });
    let llama = json!({
        "normalizer": { "type": "Sequence", "normalizers": [prepend, replace(" ", "▁")] },
        "model": random_model(rng, false), "decoder": tokenizer_json::sentence_piece_decoder(true),
    });
    let added = [("<|im_end|>", false), ("<think>", true)].map(|(content, normalized)| {
        json!({
            "id": 0, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false,
            "normalized": normalized,
        })
    });
    let mut files = vec![qwen, llama];
    files.iter_mut().for_each(|file| file["added_tokens"] = json!(added));
    files
}

#[test]
fn offsets_and_literal_offsets_are_mapped_through_the_normalizer() {
    let rng = &mut StdRng::seed_from_u64(1);
    for (mut tokenizer, reference) in common_tokenizers(rng).iter().map(load_with_reference) {
        for _ in 0..1000 {
            let text = random_text(rng);
            tokenizer.encoder.window = rng.random_range(1..40);
            let expected = reference.encode_char_offsets(&text[..], false).unwrap();
            let starts: Vec<_> = expected.get_offsets().iter().map(|offsets| offsets.0).collect();
            assert_eq!(tokenizer.encode_with_offsets(&text, false).unwrap().offsets, starts, "{text:?}");

            // Every added token inside `text` is marked as literal. Only the one between the two copies is a real
            // token.
            let (plain, end) = (encode_plain(&reference, &text), "<|im_end|>");
            let twice = [&text[..], end, &text].concat();
            let literal_offsets = twice.match_indices('<').map(|(at, _)| at + 1).filter(|&at| at != text.len() + 1);
            let ids =
                tokenizer.encoder.encode_with_literals(&twice, &literal_offsets.collect::<Vec<_>>(), false).unwrap();
            assert_eq!(ids, [&plain[..], &[tokenizer.id(end).unwrap()], &plain].concat(), "{text:?}");
        }
    }
}

#[test]
fn tokenizing_reserves_little_more_memory_than_its_result() {
    for (tokenizer, _) in common_tokenizers(&mut StdRng::seed_from_u64(1)).iter().map(load_with_reference) {
        for fragment in ["the cat, ", "a", " ", "🦜", "<|im_end|>"] {
            let text = fragment.repeat((1 << 20) / fragment.len());
            let within = |mib| {
                Budget::new(mib, 999).open_account().track(|| tokenizer.encode(&text, false).map(|ids| ids.len()))
            };
            let result_mib = (4 * within(500).unwrap().unwrap()) >> 20;
            assert!(within(3 * result_mib + 9).is_ok(), "{fragment}");
            assert!(result_mib == 0 || within(result_mib).is_err(), "{fragment}");
        }
    }
}

#[test]
fn encoding_and_decoding_stop_when_the_client_has_disconnected() {
    for (tokenizer, _) in common_tokenizers(&mut StdRng::seed_from_u64(1)).iter().map(load_with_reference) {
        let account = Account::unlimited();
        let outcome = account.track(|| {
            account.close();
            assert!(tokenizer.encode("the cat", true).is_err() && tokenizer.decode(&[70], true).is_err());
        });
        assert_eq!(outcome, Err(BudgetError::ClientLeft));
    }
}
