//! Translates a body of `/generate` into checked requests.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::generation::{Generation, MAX_LOGPROBS, OutputLimit, check_size};
use crate::api::{ApiError, MAX_BODY_BYTES, Server};
use crate::engine::Request;
use crate::fields::{Fields, Invalid, OneOrMany};
use crate::sampling::grammar::Source;
use crate::sampling::{LogprobsMode, MaskLogprobs};

const DEFAULT_MAX_TOKENS: usize = 128;
/// SGLang's names in `sampling_params`, and ours.
const NAMES: [(&str, &str); 7] = [
    ("max_new_tokens", "max_tokens"),
    ("min_new_tokens", "min_tokens"),
    ("sampling_seed", "seed"),
    ("no_stop_trim", "include_stop_str_in_output"),
    ("json_schema", "guided_json"),
    ("regex", "guided_regex"),
    ("ebnf", "guided_grammar"),
];
/// The fields outside `sampling_params` that each item of a batch has, from one value or from a list.
const ITEM_FIELDS: [&str; 9] = [
    "sampling_params",
    "rid",
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
    "return_text_in_logprobs",
    "return_sampling_mask",
    "sampling_logprobs_mode",
    "cache_salt",
];
const UNSUPPORTED: [&str; 10] = [
    "image_data",
    "video_data",
    "audio_data",
    "input_embeds",
    "lora_path",
    "token_ids_logprob",
    "return_hidden_states",
    "return_routed_experts",
    "custom_logit_processor",
    "session_params",
];

pub struct Batch {
    pub items: Vec<Item>,
    pub is_list: bool,
    pub stream: bool,
}

pub struct Item {
    pub request: Request,
    pub wishes: Wishes,
}

/// What an output shows, beside what its program makes.
#[derive(Clone, Copy)]
pub struct Wishes {
    pub token_texts: bool,
    pub masks: bool,
    /// The masks in slime's spelling.
    pub joined_masks: bool,
    pub trace: bool,
}

enum Input {
    Text(String),
    Ids(Vec<u32>),
}

fn take_inputs<T: DeserializeOwned>(
    fields: &mut Fields,
    name: &str,
    wrap: fn(T) -> Input,
) -> Result<Option<(Vec<Input>, bool)>, Invalid> {
    Ok(fields.take::<OneOrMany<T>>(name)?.map(|inputs| {
        let is_list = matches!(inputs, OneOrMany::Many(_));
        (inputs.into_vec().into_iter().map(wrap).collect(), is_list)
    }))
}

pub fn check(server: &Server, fields: &mut Fields) -> Result<Batch, ApiError> {
    UNSUPPORTED.iter().try_for_each(|name| fields.refuse(name, &[json!(false), json!([])]))?;
    let (field, (inputs, is_list)) =
        match (take_inputs(fields, "text", Input::Text)?, take_inputs(fields, "input_ids", Input::Ids)?) {
            (Some(texts), None) => ("text", texts),
            (None, Some(ids)) => ("input_ids", ids),
            _ => return Err(Invalid::new("text", "either this field or `input_ids` is required, and not both").into()),
        };
    check_size(field, inputs.len(), 0)?;
    let (mut items, mut choices, mut tokens) = (Vec::new(), 0, 0);
    for (mut own, input) in spread(fields, inputs.len(), is_list)?.into_iter().zip(inputs) {
        let Item { request, .. } = items.push_mut(check_item(server, &mut own, field, input)?);
        (choices, tokens) = (choices + request.samples, tokens + request.samples * request.prompt_tokens());
        check_size(field, choices, tokens)?;
    }
    Ok(Batch { items, is_list, stream: fields.take_or("stream", false)? })
}

/// Each item's own fields.
fn spread(fields: &mut Fields, count: usize, is_list: bool) -> Result<Vec<Fields>, Invalid> {
    let mut items = vec![serde_json::Map::new(); count];
    for name in ITEM_FIELDS {
        let values = match fields.take_value(name) {
            None => continue,
            Some(Value::Array(values)) if values.len() == count => values,
            Some(Value::Array(_)) => {
                return Err(Invalid::new(name, format!("must be one value, or one for each of the {count} inputs")));
            }
            Some(shared) if shared.to_string().len() * count > 4 * MAX_BODY_BYTES => {
                return Err(Invalid::new(name, format!("is too large to be copied for {count} inputs")));
            }
            Some(Value::String(rid)) if name == "rid" && is_list => {
                (0..count).map(|at| format!("{rid}_{at}").into()).collect()
            }
            Some(shared) => vec![shared; count],
        };
        items.iter_mut().zip(values).for_each(|(item, value)| _ = item.insert(name.into(), value));
    }
    Ok(items.into_iter().map(Fields::from).collect())
}

fn check_item(server: &Server, fields: &mut Fields, field: &str, input: Input) -> Result<Item, ApiError> {
    let mut params: Fields = fields.take_or("sampling_params", Fields::default())?;
    let outer = ["return_sampling_mask", "cache_salt"]
        .into_iter()
        .filter_map(|name| Some((name.into(), fields.take_value(name)?)));
    params.inherit(&outer.collect::<serde_json::Map<_, _>>().into());
    let rename = |name: String| match NAMES.iter().find(|(_, ours)| *ours == name) {
        _ if [field, "return_sampling_mask"].contains(&name.as_str()) => name,
        known => format!("sampling_params.{}", known.map_or(name.as_str(), |(theirs, _)| theirs)),
    };
    let (mut generation, joined_masks) =
        take_generation(server, &mut params).map_err(|error| ApiError::from(error).renamed(rename))?;
    server.unknown_fields.log(&params);

    let program = &mut generation.program;
    let (masks, mask_logprobs) =
        (program.masks.is_some(), fields.take_or("sampling_logprobs_mode", MaskLogprobs::Selected)?);
    program.masks = (masks || joined_masks).then_some(mask_logprobs);
    // slime compares these logprobs with its own over the mask.
    program.logprobs_mode.get_or_insert(if joined_masks { LogprobsMode::Processed } else { LogprobsMode::Tempered });
    let best = fields.take_in("top_logprobs_num", 0..=MAX_LOGPROBS)?.unwrap_or(0);
    program.logprobs = fields.take_or("return_logprob", false)?.then_some(best);
    let scored_after =
        fields.take_in("logprob_start_len", -1..=i64::MAX)?.and_then(|start| usize::try_from(start).ok());
    generation.prompt_logprobs = scored_after.and(program.logprobs);

    let tokens = match input {
        Input::Ids(ids) => ids,
        Input::Text(text) => {
            generation.check_text_length(server, field, &text)?;
            server.environment.tokenizer.encode(&text, true).map_err(|error| Invalid::new(field, error))?
        }
    };
    let (request, options) =
        generation.into_request(server, "gen", field, vec![tokens]).map_err(|error| error.renamed(rename))?;
    let label = fields.take_if("rid", "1 to 256 bytes", |rid: &Arc<str>| (1..=256).contains(&rid.len()))?;
    let wishes = Wishes {
        token_texts: fields.take_or("return_text_in_logprobs", false)?,
        masks,
        joined_masks,
        trace: options.trace,
    };
    Ok(Item { request: Request { label, scored_after: scored_after.unwrap_or(0), ..request }, wishes })
}

/// Also tells whether slime's masks are asked for.
fn take_generation(server: &Server, params: &mut Fields) -> Result<(Generation, bool), Invalid> {
    NAMES.iter().for_each(|(theirs, ours)| params.rename(theirs, ours));
    params.refuse("stop_regex", &[json!([])])?;
    // No tokenizer that loads here puts spaces between special tokens.
    params.take::<bool>("spaces_between_special_tokens")?;
    let mut custom: Fields = params.take_or("custom_params", Fields::default())?;
    let joined_masks =
        custom.take_or("return_top_p_token_ids", false).map_err(|error| error.within("custom_params"))?;
    server.unknown_fields.log(&custom);
    let limit = OutputLimit { asked: params.take("max_tokens")?, default: DEFAULT_MAX_TOKENS };
    let mut generation = Generation::take(server, params, limit)?;
    generation.program.grammar = Source::take(params)?.map(|source| server.grammars.compile(&source)).transpose()?;
    Ok((generation, joined_masks))
}
