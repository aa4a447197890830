//! The formats in which models write their calls, and how a chat template shows which one its model uses.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub const PYTHON_TAG: &str = "<|python_tag|>";
pub const ARGS_TAG: &str = "[ARGS]";
pub const CALL_ID_TAG: &str = "[CALL_ID]";
const TOOL_CALL_TAG: &str = "<tool_call>";
const MISTRAL_TAG: &str = "[TOOL_CALLS]";
const GRANITE_TAG: &str = "<|tool_call|>";

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub enum ToolDialect {
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`, as in Qwen2.5, Qwen3 and SmolLM3.
    Hermes,
    /// `<tool_call><function=…><parameter=…>…</parameter></function></tool_call>`, as in Qwen3.5.
    Xml,
    /// A list of Hermes' objects between its tags.
    SmolLm2,
    /// `{"name": …, "parameters": …}` at the start of the answer.
    Llama3,
    /// `[TOOL_CALLS]` and a list of objects.
    Mistral,
    /// `[TOOL_CALLS]name[ARGS]{…}`.
    MistralArgs,
    /// `<|tool_call|>` and a list of objects.
    Granite,
}

/// The names for `--tool-call-parser`, which are vLLM's where it has one. A dialect's first name is its own.
const NAMES: [(&str, ToolDialect); 10] = [
    ("hermes", ToolDialect::Hermes),
    ("smollm3", ToolDialect::Hermes),
    ("qwen3_json", ToolDialect::Hermes),
    ("qwen3_xml", ToolDialect::Xml),
    ("qwen3_coder", ToolDialect::Xml),
    ("smollm2", ToolDialect::SmolLm2),
    ("llama3_json", ToolDialect::Llama3),
    ("mistral", ToolDialect::Mistral),
    ("mistral_args", ToolDialect::MistralArgs),
    ("granite", ToolDialect::Granite),
];

impl ToolDialect {
    /// Detects the dialect from a chat template's source. Other formats use the same tags, so a tag alone is not
    /// enough.
    pub fn of_template(source: &str) -> Option<Self> {
        let source = source.replace([' ', '\\'], "");
        let has = |text| source.contains(text);
        let has_elements = has("<function=") || has("<arg_key>");
        let has_objects = !has_elements && (has(r#""arguments":"#) || has("function|tojson"));
        let signs = [
            (has(MISTRAL_TAG), Self::Mistral.as_in(&source)),
            (has(GRANITE_TAG) && has("<|start_of_role|>"), Self::Granite),
            (has(TOOL_CALL_TAG) && has("<function=") && has("<parameter="), Self::Xml),
            (has("<tool_call>[") && has_objects, Self::SmolLm2),
            (has(TOOL_CALL_TAG) && has_objects, Self::Hermes),
            (has("<|start_header_id|>") && has("ipython") && has(r#""parameters":"#) && !has_elements, Self::Llama3),
        ];
        signs.into_iter().find_map(|(is_shown, dialect)| is_shown.then_some(dialect))
    }

    /// The dialect that a model is asked for if its template shows none.
    pub fn fallback(source: &str) -> Self {
        match () {
            // SmolLM3 has the same name in its system message, and differs in that it thinks.
            () if source.contains("SmolLM") && !source.contains("<think>") => Self::SmolLm2,
            () if source.contains("[SYSTEM_PROMPT]") => Self::Mistral,
            () => Self::Hermes,
        }
    }

    /// The form of this dialect that a template uses. In vLLM, the name `mistral` stands for both of Mistral's.
    pub fn as_in(self, source: &str) -> Self {
        if self == Self::Mistral && source.contains(ARGS_TAG) { Self::MistralArgs } else { self }
    }

    /// The tag that opens a call, or a list of calls.
    pub fn open(self) -> Option<&'static str> {
        match self {
            Self::Hermes | Self::Xml | Self::SmolLm2 => Some(TOOL_CALL_TAG),
            Self::Mistral | Self::MistralArgs => Some(MISTRAL_TAG),
            Self::Granite => Some(GRANITE_TAG),
            Self::Llama3 => None,
        }
    }

    /// Granite 3.1 spells out this tag, although its template asks for the other.
    pub fn other_open(self) -> Option<&'static str> {
        (self == Self::Granite).then_some(TOOL_CALL_TAG)
    }

    pub fn close(self) -> Option<&'static str> {
        (self.open() == Some(TOOL_CALL_TAG)).then_some("</tool_call>")
    }

    /// All the markup that may be a token of its own.
    pub fn markers(self) -> Vec<&'static str> {
        let inner: &[_] = match self {
            Self::Llama3 => &[PYTHON_TAG],
            Self::MistralArgs => &[CALL_ID_TAG, ARGS_TAG],
            _ => &[],
        };
        [self.open(), self.other_open(), self.close()].into_iter().flatten().chain(inner.iter().copied()).collect()
    }

    /// Whether all calls of a turn stand in one JSON list.
    pub(super) fn is_list(self) -> bool {
        matches!(self, Self::SmolLm2 | Self::Mistral | Self::Granite)
    }
}

impl FromStr for ToolDialect {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = NAMES.iter().find(|(known, _)| *known == name).map(|&(_, dialect)| dialect);
        found.ok_or_else(|| format!("must be one of {}", NAMES.map(|(name, _)| name).join(", ")))
    }
}

impl TryFrom<String> for ToolDialect {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

impl From<ToolDialect> for String {
    fn from(dialect: ToolDialect) -> Self {
        dialect.to_string()
    }
}

impl fmt::Display for ToolDialect {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(NAMES.iter().find(|(_, dialect)| dialect == self).map_or("", |(name, _)| name))
    }
}
