//! Reads `tools` and `tool_choice`. The model sees every tool as a function, and a namespace as a prefix of its name.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::custom_input::INPUT;
use crate::api::chat_input::ToolChoiceMode;
use crate::api::response_store::{Tool, ToolName};
use crate::budget;
use crate::chat::tools::TOOL_NAME;
use crate::chat::{self, ToolChoice};
use crate::fields::{FieldError, Fields, Limits, Rule, read_each, wire};

/// The most memory that the syntax tree of a regular expression takes for each of its bytes.
const SYNTAX_BYTES: usize = 512;

wire! {
    pub struct ResponsesTool {
        /// `function`, `custom` or `namespace`. A hosted tool, such as `web_search`, is skipped.
        optional r#type: String = "function".into();
        required name: String, TOOL_NAME;
        optional description: String;
        /// A function's JSON schema.
        optional parameters: Map<String, Value>;
        /// Refuse a schema that cannot be enforced in full.
        optional strict: bool = false;
        /// What the input of a custom tool looks like.
        optional format: InputFormat = InputFormat::Text;
        /// The functions and custom tools of a namespace.
        optional tools: Vec<Fields> as Vec<Map<String, Value>> = Vec::new();
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum InputFormat {
    Text,
    Grammar { syntax: GrammarSyntax, definition: String },
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum GrammarSyntax {
    Lark,
    Regex,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be none, auto, required, a tool with its type and name, or allowed_tools")]
pub enum ResponsesToolChoice {
    Mode(ToolChoiceMode),
    Allowed { mode: ToolChoiceMode, tools: Vec<ToolReference> },
    One(ToolReference),
}

#[derive(Deserialize, JsonSchema)]
pub struct ToolReference {
    r#type: String,
    name: Option<String>,
    namespace: Option<String>,
}

/// Returns a tool's type, unless it is one that the client runs and the model can be told about.
pub fn hosted_type(kind: Option<&Value>) -> Option<&str> {
    kind?.as_str().filter(|kind| !["function", "custom", "namespace"].contains(kind))
}

/// Reads lists of tools, and reports in the `request` what it leaves out.
pub struct ToolReader<'a> {
    pub request: &'a mut Fields,
    pub limits: &'a Limits,
}

impl ToolReader<'_> {
    pub fn read(&mut self, tools: Vec<Fields>, namespace: Option<&str>) -> Result<Vec<Tool>, FieldError> {
        let mut all = Vec::new();
        self.limits.tools.check("tools", tools.len())?;
        read_each("tools", tools, |tool| self.read_tool(tool, namespace).map(|tools| all.extend(tools)))?;
        Ok(all)
    }

    fn read_tool(&mut self, mut fields: Fields, namespace: Option<&str>) -> Result<Vec<Tool>, FieldError> {
        if let Some(hosted) = hosted_type(fields.get("type")) {
            self.request.add_ignored(format!("tools.{hosted}"));
            return Ok(Vec::new());
        }
        let ResponsesTool { r#type: kind, name, description, parameters, strict, format, tools } =
            ResponsesTool::take(&mut fields)?;
        self.request.add_unread("tools", &fields);
        if kind == "namespace" {
            if namespace.is_some() {
                return Err(FieldError::new("type", "a namespace cannot hold another"));
            }
            let mut tools = self.read(tools, Some(&name))?;
            if let Some((first, about)) = tools.first_mut().zip(description.filter(|text| !text.is_empty())) {
                add_paragraph(&mut first.function, &format!("About all tools that start with {name}__: {about}"));
            }
            return Ok(tools);
        }
        let name = ToolName { namespace: namespace.map(String::from), name, is_custom: kind == "custom" };
        let mut function =
            chat::Tool { name: name.flat(), description, parameters, is_strict: strict, ..chat::Tool::default() };
        TOOL_NAME.check("name", &function.name)?;
        if name.is_custom {
            self.describe_input(&mut function, format)?;
        }
        Ok(vec![Tool { function, name }])
    }

    /// Makes a custom tool a function of one string.
    fn describe_input(&mut self, function: &mut chat::Tool, format: InputFormat) -> Result<(), FieldError> {
        let mut input = json!({ "type": "string", "description": "The tool's whole input, as free text." });
        match format {
            InputFormat::Text => {}
            InputFormat::Grammar { syntax: GrammarSyntax::Regex, definition } => {
                self.check_regex(&definition)?;
                (input["pattern"], function.is_strict) = (format!("^(?:{definition})$").into(), true);
            }
            // The input is generated as a JSON string, and a schema cannot hold that to a context-free grammar.
            InputFormat::Grammar { syntax: GrammarSyntax::Lark, definition } => {
                add_paragraph(function, &format!("The input must follow this Lark grammar:\n{definition}"));
                self.request.add_ignored("tools.custom.format");
            }
        }
        function.parameters = Some(Map::from_iter([
            ("type".into(), "object".into()),
            ("properties".into(), json!({ INPUT: input })),
            ("required".into(), json!([INPUT])),
            ("additionalProperties".into(), false.into()),
        ]));
        Ok(())
    }

    /// Between anchors, an invalid expression such as `a)|(b` could become a valid one that means something else.
    fn check_regex(&self, regex: &str) -> Result<(), FieldError> {
        const FIELD: &str = "format.definition";
        self.limits.grammar_bytes.check(FIELD, regex.len())?;
        budget::reserve_ahead(SYNTAX_BYTES * regex.len()).map_err(|refusal| FieldError::new(FIELD, refusal))?;
        let parsed = regex_syntax::ast::parse::Parser::new().parse(regex);
        parsed.map(drop).map_err(|error| FieldError::new(FIELD, format!("is not a valid regex: {}", error.kind())))
    }
}

fn add_paragraph(function: &mut chat::Tool, text: &str) {
    let earlier = function.description.take().map(|earlier| earlier + "\n\n");
    function.description = Some(earlier.unwrap_or_default() + text);
}

impl ResponsesToolChoice {
    /// Returns the choice, and the names of the tools that it allows if it limits them.
    pub fn resolve(self, tools: &[Tool], limits: &Limits) -> Result<(ToolChoice, Option<Vec<String>>), FieldError> {
        match self {
            Self::Mode(mode) => Ok((mode.into(), None)),
            Self::Allowed { mode, tools: allowed } => {
                limits.tools.check("tool_choice.tools", allowed.len())?;
                let names = allowed.iter().map(|reference| reference.find(tools)).collect::<Result<Vec<_>, _>>()?;
                let is_allowed = std::collections::HashSet::<_>::from_iter(names.into_iter().flatten());
                Ok((mode.into(), Some(is_allowed.into_iter().cloned().collect())))
            }
            Self::One(reference) => match &reference.find(tools)?[..] {
                [] => Err(choice_error(format!(
                    "demands the hosted tool {:?}, which this server lacks",
                    reference.r#type
                ))),
                [name] => Ok((ToolChoice::Named(String::clone(name)), None)),
                names => Ok((ToolChoice::Required, Some(names.iter().copied().cloned().collect()))),
            },
        }
    }
}

impl ToolReference {
    /// The model's names for the tools that are meant. There are none for a hosted tool.
    fn find<'a>(&self, tools: &'a [Tool]) -> Result<Vec<&'a String>, FieldError> {
        let name = match (self.r#type.as_str(), &self.name) {
            ("function" | "custom" | "namespace", Some(name)) => name,
            ("function" | "custom" | "namespace", None) => return Err(choice_error("must give the tool's `name`")),
            ("allowed_tools", _) => return Err(choice_error("allowed_tools needs a `mode` and a list of `tools`")),
            _ => return Ok(Vec::new()),
        };
        let matching = |matches: &dyn Fn(&ToolName) -> bool| {
            let found = Vec::from_iter(tools.iter().filter(|tool| matches(&tool.name)).map(|tool| &tool.function.name));
            Some(found).filter(|found| !found.is_empty())
        };
        let found = match self.r#type.as_str() {
            "namespace" => matching(&|tool| tool.namespace.as_ref() == Some(name)),
            // Clients that have no field for the namespace leave it out, or put it before the name with a dot or `__`.
            _ => matching(&|tool| tool.name == *name && tool.namespace == self.namespace).or_else(|| {
                let (namespace, name) =
                    name.rsplit_once('.').map_or((None, &**name), |(left, right)| (Some(left), right));
                let is_inside = |tool: &ToolName| namespace.is_none() || tool.namespace.as_deref() == namespace;
                matching(&|tool| {
                    self.namespace.is_none() && (tool.name == name || tool.flat() == name) && is_inside(tool)
                })
            }),
        };
        found.ok_or_else(|| choice_error(format!("{name:?} matches nothing in `tools`")))
    }
}

fn choice_error(reason: impl std::fmt::Display) -> FieldError {
    FieldError::new("tool_choice", reason)
}
