//! Runs tools through the real sampler and parser, with a small tokenizer.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::backend::{Isa, LogitsRow};
use crate::chat::format::find_format;
use crate::chat::tools::{ToolCallParser, ToolDialect, Tools};
use crate::chat::{Conversation, Event, ModelTokens, Tool, ToolCall, ToolChoice};
use crate::fields::Fields;
use crate::sampling::grammar::{Compiler, Source};
use crate::sampling::{Sampler, SamplingContext, SamplingParams};
use crate::text::Tokenizer;

pub const DIALECTS: [ToolDialect; 7] = [
    ToolDialect::Hermes,
    ToolDialect::Xml,
    ToolDialect::SmolLm2,
    ToolDialect::Llama3,
    ToolDialect::Mistral,
    ToolDialect::MistralArgs,
    ToolDialect::Granite,
];
pub const EOS: u32 = 2;

/// The tools `f` with these parameters, and `f_2` without any.
pub fn tools(dialect: ToolDialect, parameters: &Value, tool_choice: ToolChoice) -> Tools {
    let tool = |name: &str, parameters| Tool { name: name.into(), parameters, is_strict: true, ..Tool::default() };
    let tools = vec![tool("f", parameters.as_object().cloned()), tool("f_2", None)];
    Tools::new(&Conversation { tools, tool_choice, ..Conversation::default() }, dialect).unwrap()
}

/// Calls of `f` as a prompt would have them.
pub fn written(tools: &Tools, arguments: &[Value]) -> String {
    let call = |arguments: &Value| ToolCall {
        id: String::new(),
        name: "f".into(),
        arguments: arguments.as_object().unwrap().clone(),
    };
    let mut calls = Vec::from_iter(arguments.iter().map(call));
    tools.prepare_calls(&mut calls);
    tools.dialect.write_calls(&calls)
}

#[derive(Debug, Default, PartialEq)]
pub struct Parsed {
    pub text: String,
    /// The name and the arguments of each complete call.
    pub calls: Vec<(String, Value)>,
    /// The arguments of a call without an end.
    pub cut_off: Option<String>,
}

/// Parses the pieces of an output, and checks the order of the events.
pub fn parse<'a>(mut parser: ToolCallParser, pieces: impl IntoIterator<Item = &'a str>) -> Parsed {
    let (mut events, mut parsed, mut name) = (Vec::new(), Parsed::default(), String::new());
    pieces.into_iter().for_each(|piece| parser.push(piece, &mut events));
    parser.finish(&mut events);
    for event in &events {
        match (event, &mut parsed.cut_off) {
            (Event::Text(text), None) if !text.is_empty() => parsed.text += text,
            (Event::CallStart(start), None) => (name, parsed.cut_off) = (start.clone(), Some(String::new())),
            (Event::Arguments(piece), Some(arguments)) if !piece.is_empty() => *arguments += piece,
            (Event::CallEnd, Some(_)) => {
                let arguments = parsed.cut_off.take().unwrap();
                parsed.calls.push((name.clone(), arguments.parse().unwrap_or(arguments.into())));
            }
            _ => panic!("{event:?} is out of place in {events:?}"),
        }
    }
    parsed
}

/// A dialect with a vocabulary that has its markers as tokens, or lacks them.
pub struct Model {
    pub dialect: ToolDialect,
    pub context: Arc<SamplingContext>,
    compiler: Compiler,
}

pub struct Request {
    pub params: Arc<SamplingParams>,
    pub parser: ToolCallParser,
}

impl Model {
    /// `words` become tokens too.
    pub fn new(dialect: ToolDialect, has_tokens: bool, words: &[&str]) -> Self {
        let mut file: Value = include_str!("../../../../tests/fixtures/qwen3/tokenizer.json").parse().unwrap();
        let added = file["added_tokens"].as_array_mut().unwrap();
        let first_id = added[3]["id"].as_u64().unwrap();
        added.truncate(3);
        let markers = dialect.markers().into_iter().filter(|&tag| has_tokens && Some(tag) != dialect.other_open());
        for (id, text) in (first_id..).zip(markers.chain(words.iter().copied())) {
            let mut token = added[0].clone();
            let is_special = dialect.markers().contains(&text) && dialect.close().is_none();
            (token["id"], token["content"], token["special"]) = (id.into(), text.into(), is_special.into());
            added.push(token);
        }
        let tokenizer = Arc::new(Tokenizer::from_json(file.to_string().as_bytes()).unwrap());
        let model = ModelTokens { vocab_size: tokenizer.vocab_size(), eos_token_ids: &[EOS] };
        let format = Arc::new(find_format(&tokenizer, model, dialect, "", std::iter::empty()));
        let context =
            Arc::new(SamplingContext { format, ..SamplingContext::new(tokenizer, model.vocab_size, vec![EOS]) });
        Self { dialect, compiler: Compiler::without_sandbox(Arc::clone(&context)), context }
    }

    /// A request whose `fields` may hold a grammar for the answer.
    pub fn request(&self, parameters: &Value, tool_choice: ToolChoice, fields: Value) -> Request {
        self.requests(parameters, tool_choice, fields).next().unwrap()
    }

    /// The request with its grammar, and then with each of that grammar's fallbacks.
    pub fn requests(
        &self,
        parameters: &Value,
        tool_choice: ToolChoice,
        fields: Value,
    ) -> impl Iterator<Item = Request> {
        let mut tools = tools(self.dialect, parameters, tool_choice);
        let mut fields: Fields = serde_json::from_value(fields).unwrap();
        let answer = Source::take(&mut fields, &self.context.limits).unwrap();
        let source = tools.combine_grammar(answer, &self.context.format).unwrap().unwrap();
        let (parser, mut next) = (ToolCallParser::new(tools.into()), Some(Box::new(source)));
        std::iter::from_fn(move || {
            let source = next.take()?;
            let mut greedy: Fields = serde_json::from_value(json!({ "temperature": 0 })).unwrap();
            let mut params = SamplingParams::take_with_tools(&mut greedy, &self.context, true).unwrap();
            let compiled = self.compiler.for_request(None).compile(&source);
            params.grammar = Some(compiled.unwrap_or_else(|error| panic!("{error}\n{}", source.lark.text())));
            next = source.fallback;
            Some(Request { params: params.into(), parser: parser.clone() })
        })
    }

    /// Generates with the logits that `row` gives for the output so far. Returns the text and whether it is complete.
    pub fn generate(&self, request: &Request, limit: usize, mut row: impl FnMut(&[u8]) -> Vec<f32>) -> (String, bool) {
        let (mut sampler, mut bytes) = (Sampler::new(Arc::clone(&request.params), 0, vec![0].into()), Vec::new());
        let is_complete = (0..limit).any(|_| {
            let token = sampler.sample(LogitsRow::new(&row(&bytes), Isa::detect().unwrap()), None);
            let token = token.unwrap_or_else(|error| panic!("{error} after {:?}", String::from_utf8_lossy(&bytes)));
            token.filter(|token| token.id != EOS).is_none_or(|token| {
                bytes.extend(self.context.tokenizer.bytes(token.id));
                token.completes_grammar
            })
        });
        (String::from_utf8_lossy(&bytes).into(), is_complete)
    }

    /// Whether the grammar lets a model write exactly `text`, with the longest tokens that it allows.
    pub fn allows(&self, request: &Request, text: &str) -> bool {
        let row = |output: &[u8]| {
            let rest = text.as_bytes().strip_prefix(output).unwrap_or_default();
            let logit = |(id, bytes): (u32, &[u8])| match id {
                EOS => 0.5,
                _ if rest.starts_with(bytes) => bytes.len() as f32,
                _ => 0.0,
            };
            self.context.tokens().map(logit).collect()
        };
        self.generate(request, text.len() + 1, row) == (text.into(), true)
    }
}
