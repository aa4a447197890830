//! Reads the request fields that can hold a grammar, and translates the grammar to Lark.

use serde_json::{Value, json};

use super::{Lark, Schema, Scope, gbnf, literal};
use crate::budget;
use crate::fields::{FieldError, Fields, Limits, parse_json, wire};

wire! {
    pub struct GrammarFields {
        optional response_format: Fields as ResponseFormat;
        optional structured_outputs: Fields as StructuredOutputs = Fields::default();
        /// The older spelling of `structured_outputs.json`.
        optional guided_json: Value;
        /// The older spelling of `structured_outputs.regex`.
        optional guided_regex: String;
        /// The older spelling of `structured_outputs.choice`.
        optional guided_choice: Vec<String>;
        /// The older spelling of `structured_outputs.grammar`.
        optional guided_grammar: String;
    }
}

wire! {
    struct ResponseFormat {
        /// `text`, `json_object` or `json_schema`.
        required r#type: String;
        optional json_schema: Fields as NamedSchema;
        /// The schema as llama.cpp takes it, with the type `json_object` or `json_schema`.
        optional schema: Value;
    }
}

wire! {
    struct NamedSchema {
        required schema: Value;
        /// Refuse a schema with a keyword that cannot be enforced. Otherwise `X-Sconce-Ignored` names the keyword.
        optional strict: bool = false;
    }
}

wire! {
    struct StructuredOutputs {
        /// A JSON schema, or a string that holds one.
        optional json: Value;
        optional regex: String;
        optional choice: Vec<String>;
        /// A grammar in Lark or GBNF.
        optional grammar: String;
        optional json_object: bool = false;
    }
}

/// A grammar that has not been compiled yet.
pub struct Source {
    /// The request field that errors about this grammar name.
    pub field: String,
    pub lark: Lark,
    pub scope: Scope,
    /// The names for `X-Sconce-Ignored` of the schema keywords that this grammar leaves out, like `tools.not`.
    pub ignored: Vec<String>,
    /// A looser grammar that takes this one's place if it cannot be compiled. Only schemas that are not strict have
    /// one.
    pub fallback: Option<Box<Source>>,
}

impl Source {
    /// Takes the request's grammar from whichever field holds it. More than one grammar is an error.
    pub fn take(fields: &mut Fields, limits: &Limits) -> Result<Option<Self>, FieldError> {
        // Escaping can make the Lark text six times as long as the input, and the text is copied once.
        budget::reserve_ahead(12 * fields.bytes_of(GrammarFields::NAMES))
            .map_err(|refusal| FieldError::new("response_format", refusal))?;
        let request = GrammarFields::take(fields)?;
        let format = request.response_format.map_or(Ok(None), read_format);
        let mut found = Vec::from_iter(format.map_err(|error| error.within("response_format"))?);
        let structured =
            read_structured(request.structured_outputs).map_err(|error| error.within("structured_outputs"))?;
        let guided = StructuredOutputs {
            json: request.guided_json,
            regex: request.guided_regex,
            choice: request.guided_choice,
            grammar: request.guided_grammar,
            json_object: false,
        };
        for (prefix, options) in [("structured_outputs.", structured), ("guided_", guided)] {
            for (kind, lark) in options.into_larks(limits) {
                let field = format!("{prefix}{kind}");
                let lark = lark.map_err(|reason| FieldError::new(&field, reason))?;
                found.push(Self::answer(field, lark));
            }
        }
        if let [Self { field: first, .. }, Self { field: second, .. }, ..] = found.as_slice() {
            return Err(FieldError::new(second, format!("a request takes one grammar, and `{first}` is one too")));
        }
        Ok(found.pop())
    }

    fn answer(field: String, lark: Lark) -> Self {
        Self { field, lark, scope: Scope::Answer, ignored: Vec::new(), fallback: None }
    }

    fn response_format(schema: &Schema, is_strict: bool) -> Result<Self, String> {
        let looser = if is_strict { None } else { schema.looser() };
        Ok(Self {
            ignored: schema.ignored.iter().map(|keyword| format!("response_format.{keyword}")).collect(),
            fallback: looser.map(|looser| Self::response_format(&looser, false)).transpose()?.map(Box::new),
            ..Self::answer("response_format".into(), Lark::Expression(schema.rule(&schema.root)?))
        })
    }
}

fn read_structured(mut fields: Fields) -> Result<StructuredOutputs, FieldError> {
    let structured = StructuredOutputs::take(&mut fields)?;
    // vLLM's clients may send all of its options with their default values.
    for name in ["disable_any_whitespace", "disable_additional_properties", "disable_fallback"] {
        fields.refuse(name, &[json!(false)])?;
    }
    fields.finish().map(|()| structured)
}

fn json_grammar(schema: &Value) -> Result<Lark, String> {
    let schema = Schema::new(schema, true)?;
    schema.rule(&schema.root).map(Lark::Expression)
}

fn read_format(mut fields: Fields) -> Result<Option<Source>, FieldError> {
    let format = ResponseFormat::take(&mut fields)?;
    let named = format.json_schema.map(|mut named| NamedSchema::take(&mut named)).transpose();
    let named = named.map_err(|error| error.within("json_schema"))?;
    let is_strict = named.as_ref().is_some_and(|named| named.strict);
    let (field, schema) = match (named, format.schema) {
        (Some(named), Some(schema)) if named.schema != schema => {
            return Err(FieldError::new("schema", "differs from `json_schema.schema`; give only one"));
        }
        (Some(named), _) => ("json_schema.schema", Some(named.schema)),
        // In llama.cpp, an empty schema means any JSON object.
        (None, schema) => {
            ("schema", schema.map(|schema| if schema == json!({}) { json!({ "type": "object" }) } else { schema }))
        }
    };
    let schema = match (format.r#type.as_str(), schema) {
        ("text", None) => return Ok(None),
        ("text", Some(_)) => return Err(FieldError::new(field, "cannot apply to the type text")),
        ("json_object" | "json_schema", Some(schema)) => schema,
        ("json_object", None) => json!({ "type": "object" }),
        ("json_schema", None) => return Err(FieldError::missing("json_schema")),
        (other, _) => {
            return Err(FieldError::new("type", format!("must be text, json_object or json_schema, not {other:?}")));
        }
    };
    let source = Schema::new(&schema, is_strict).and_then(|schema| Source::response_format(&schema, is_strict));
    source.map(Some).map_err(|reason| FieldError::new(field, reason))
}

impl StructuredOutputs {
    /// Returns the name of each field that is set, with its grammar or the reason why it is invalid.
    fn into_larks(self, limits: &Limits) -> impl Iterator<Item = (&'static str, Result<Lark, String>)> {
        let json = self.json.map(|schema| match schema {
            Value::String(text) => {
                json_grammar(&parse_json(&text, limits.json_depth).map_err(|error| format!("is not JSON: {error}"))?)
            }
            schema => json_grammar(&schema),
        });
        let regex = self.regex.map(|regex| match regex.as_str() {
            "" => Ok(Lark::Expression(literal(""))),
            _ => Ok(Lark::Expression(format!("/{}/", llguidance::regex_to_lark(&regex, "")))),
        });
        // The choices form one terminal, or the greedy lexer could go wrong when one choice is a prefix of another.
        let choice = self.choice.map(|choices| match Vec::from_iter(choices.iter().map(|choice| literal(choice))) {
            literals if literals.is_empty() => Err("must be a list of at least one string".into()),
            literals => Ok(Lark::Terminal(literals.join(" | "))),
        });
        let grammar = self.grammar.map(|text| match text.strip_prefix("start: ") {
            // A client's grammar that consists of only a start rule can be combined with tools.
            Some(expression) if !expression.contains('\n') => Ok(Lark::Expression(expression.into())),
            _ if gbnf::is_gbnf(&text) => gbnf::to_lark(&text, limits.grammar_bytes).map_err(|error| error.to_string()),
            _ => Ok(Lark::Rules(text)),
        });
        let object = self.json_object.then(|| json_grammar(&json!({ "type": "object" })));
        let kinds =
            [("json", json), ("regex", regex), ("choice", choice), ("grammar", grammar), ("json_object", object)];
        kinds.into_iter().filter_map(|(kind, lark)| Some((kind, lark?)))
    }
}
