//! Writes tools, calls and results into the messages, for templates that do not.

use serde_json::{Value, json};

use super::dialect::{ARGS_TAG, ToolDialect};
use super::tool_set::Tools;
use super::value_type::{CONSTANTS, VALUE_END, ValueType};
use super::xml::{FUNCTION_END, PARAMETER_START, choose_shape};
use crate::chat::conversation::ToolCall;
use crate::chat::python_json::dumps;
use crate::chat::special_tokens::MARK;

pub const RESULT_TAGS: [&str; 2] = ["<tool_response>", "</tool_response>"];

impl ToolDialect {
    /// The part of the system message that lists the tools.
    pub fn instructions(self, tools: &[Value]) -> String {
        let arguments = [("parameter".to_owned(), "value".into())].into_iter().collect();
        let example = self.write_calls(&[ToolCall { id: String::new(), name: "function_name".into(), arguments }]);
        format!(
            "You have access to the following tools:\n<tools>{}</tools>\n\n\
             When a tool can help with the request, reply with only the calls, in this format:\n{example}\n\
             When no tool fits, or once you have the results, reply to the user in plain text.",
            dumps(&tools.into())
        )
    }

    /// An earlier turn's calls as the model writes them. They must have been prepared.
    pub fn write_calls(self, calls: &[ToolCall]) -> String {
        let (open, close) = (self.open().unwrap_or_default(), self.close().unwrap_or_default());
        let write = |ToolCall { name, arguments, .. }: &ToolCall| {
            let object = |key: &str| dumps(&json!({ "name": name, key: arguments }));
            match self {
                Self::Hermes => format!("{open}\n{}\n{close}", object("arguments")),
                Self::Xml => {
                    let elements: String = arguments.iter().map(|(key, value)| write_element(key, value)).collect();
                    format!("{open}\n<function={name}>\n{elements}{FUNCTION_END}\n{close}")
                }
                Self::MistralArgs => format!("{open}{name}{ARGS_TAG}{}", dumps(&arguments.clone().into())),
                Self::Llama3 => object("parameters"),
                Self::SmolLm2 | Self::Mistral | Self::Granite => object("arguments"),
            }
        };
        let calls = Vec::from_iter(calls.iter().map(write));
        match self {
            Self::Hermes | Self::Xml => calls.join("\n"),
            Self::MistralArgs => calls.concat(),
            Self::Llama3 => calls.join("; "),
            Self::SmolLm2 | Self::Mistral | Self::Granite => format!("{open}[{}]{close}", calls.join(", ")),
        }
    }

    /// A call's result as the text of a user's turn. `is_last` means that no other result follows it.
    pub fn write_result(self, result: &str, is_last: bool) -> String {
        // These models were not trained on results, and answer a bare one with the same call again.
        let request = match self {
            _ if !is_last => "",
            Self::SmolLm2 => "\nThe call is done. Do not repeat it. Now tell me in plain words what it returned.",
            _ => {
                "\nThis is the result of your call. Use it to continue. Call a tool only if you still need something \
                 else, and otherwise write your answer as plain text."
            }
        };
        let [open, close] = RESULT_TAGS;
        format!("{open}\n{result}\n{close}{request}")
    }
}

fn write_element(key: &str, value: &Value) -> String {
    let python = CONSTANTS.iter().find(|(.., constant)| constant == value).map(|(python, ..)| *python);
    let text = python.or(value.as_str()).map_or_else(|| dumps(value), String::from);
    format!("{PARAMETER_START}{key}>\n{text}{VALUE_END}\n")
}

impl Tools {
    /// Puts the strings in JSON quotes that the XML dialect cannot write raw. The calls hold the guard's marks.
    pub fn prepare_calls(&self, calls: &mut [ToolCall]) {
        let plain = |text: &str| text.replace(MARK, "");
        for call in calls.iter_mut().filter(|_| self.dialect == ToolDialect::Xml) {
            let name = plain(&call.name);
            let function = self.functions.iter().find(|function| function.name == name);
            let root = function.and_then(|function| function.schema.as_ref().ok()).map(|schema| &schema.root);
            let keys = Vec::from_iter(call.arguments.keys().map(|key| plain(key)));
            let values = Vec::from_iter(call.arguments.values());
            let fits = |index: usize, kind: &ValueType| kind.fits(values[index]);
            let shape = root.map(|root| (root, choose_shape(root, &keys, fits)));
            for (key, value) in keys.iter().zip(call.arguments.values_mut()) {
                let Some(text) = value.as_str().map(plain) else { continue };
                let kind = shape.as_ref().map(|(root, shape)| ValueType::new(root, shape.property(Some(key))));
                if text.contains(VALUE_END) || kind.is_some_and(|kind| kind.needs_quotes(&text)) {
                    *value = value.to_string().into();
                }
            }
        }
    }
}
