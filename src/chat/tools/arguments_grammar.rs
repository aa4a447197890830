//! Writes the grammar of one function's arguments.

use serde_json::{Map, Value, json};

use super::rules::{Expression, Rules, any_of};
use super::shape::{Shape, object_shapes, shapes};
use super::tool_set::is_plain_name;
use super::xml::{FUNCTION_END, PARAMETER_START};
use super::xml_grammar::{any_value, typed_value};
use crate::sampling::grammar::{Schema, json_rule, literal};

/// Each argument that may come in any order takes one bit of a rule's parameter.
const MAX_UNORDERED_KEYS: usize = 63;
/// llguidance limits the number of rules that can be open at once.
const MAX_KEYS: usize = 400;
/// Keys have only the escapes that JSON requires, or one could spell a declared key in another way.
const JSON_KEY: &str = r#"/"([^"\\\x00-\x1f\x7f]|\\["\\nrt])*":/"#;
const XML_KEY: &str = r"/<parameter=[^<>\p{Cc}]{1,64}>/";

pub struct ArgumentsGrammar<'a> {
    pub rules: &'a mut Rules,
    pub is_xml: bool,
    /// Whether to write a smaller grammar, in which the arguments come in the schema's order.
    pub is_plain: bool,
}

/// The expression for an argument with its key, and whether the argument is required.
type Member = (String, bool);

impl ArgumentsGrammar<'_> {
    /// Any arguments at all.
    pub fn any(&mut self) -> Expression {
        if !self.is_xml {
            return self.rules.rule(json_rule(&json!({ "type": "object" }))?);
        }
        let value = any_value(self.rules)?;
        self.rules.rule(format!("(SPACE? {XML_KEY} {value})* SPACE? {}", literal(FUNCTION_END)))
    }

    /// Returns the rule for arguments that fit `schema`, and the keywords that it does not enforce.
    pub fn of(&mut self, schema: &Schema) -> Result<(String, Vec<&'static str>), String> {
        let shapes = object_shapes(&schema.root);
        if shapes.is_empty() {
            return Err("they must have the type object".into());
        }
        let keywords = Vec::from_iter(shapes.iter().copied().flat_map(Shape::object_keywords));
        let counts = Vec::from_iter(shapes.iter().map(|shape| shape.keys().count() + 1));
        let is_small = counts.iter().sum::<usize>() <= MAX_KEYS;
        let is_ordered = counts.iter().any(|&count| count > MAX_UNORDERED_KEYS) || (self.is_plain && counts != [1]);
        if !self.is_xml && (is_ordered || !is_small || !keywords.is_empty()) {
            let only_objects = |shape: &Shape| {
                let mut object = Map::from_iter(shape.0.as_object().cloned().into_iter().flatten());
                object.shift_remove("$defs");
                object.insert("type".into(), "object".into());
                Value::Object(object)
            };
            let object = json!({ "anyOf": Vec::from_iter(shapes.iter().map(only_objects)) });
            return Ok((self.rules.rule(schema.rule(&object)?)?, Vec::new()));
        }
        if !is_small {
            return Err(format!("this model's call format cannot hold more than {MAX_KEYS} of them to a schema"));
        }
        let options: Result<Vec<_>, _> = shapes.iter().map(|&shape| self.object(schema, shape, is_ordered)).collect();
        Ok((self.rules.rule(any_of(options?))?, keywords))
    }

    fn object(&mut self, schema: &Schema, shape: Shape, is_ordered: bool) -> Expression {
        let (keys, required) = (Vec::from_iter(shape.keys()), Vec::from_iter(shape.required()));
        let tags = Vec::from_iter(keys.iter().map(|key| match self.is_xml {
            true => literal(&format!("{PARAMETER_START}{key}>")),
            false => literal(&format!("{}:", Value::from(*key))),
        }));
        let mut members = Vec::new();
        for (key, tag) in keys.iter().zip(&tags) {
            if self.is_xml && !is_plain_name(key) {
                return Err(format!("the name {key:?} cannot stand in a <parameter> tag"));
            }
            let value = self.value(schema, shape.property(Some(key)))?;
            members.extend(value.map(|value| (format!("{tag} {value}"), required.contains(key))));
        }
        let undeclared = self.value(schema, shape.property(None))?.map(|value| -> Expression {
            let taken = if tags.is_empty() { String::new() } else { format!(" & ~{}", any_of(tags)) };
            let key = self.rules.terminal(format!("{}{taken}", if self.is_xml { XML_KEY } else { JSON_KEY }))?;
            Ok(format!("{key} {value}"))
        });
        self.members(members, undeclared.transpose()?, is_ordered)
    }

    /// Joins the members. Only the XML dialect can ask for `is_ordered` here.
    fn members(&mut self, mut members: Vec<Member>, undeclared: Option<String>, is_ordered: bool) -> Expression {
        let (open, separator, close) = match self.is_xml {
            true => ("", "", format!("SPACE? {}", literal(FUNCTION_END))),
            false => (r#""{""#, r#"SPACE? ",""#, r#"SPACE? "}""#.to_owned()),
        };
        if members.is_empty() && undeclared.is_none() && !self.is_xml {
            return Ok(r#""{" "}""#.into());
        } else if members.is_empty() || is_ordered {
            let listed = members
                .iter()
                .map(|(member, is_required)| format!("(SPACE? {member}){} ", if *is_required { "" } else { "?" }));
            let rest = undeclared.map(|member| format!("(SPACE? {member} ({separator} SPACE? {member})*)?"));
            return Ok(format!("{open} {}{} {close}", String::from_iter(listed), rest.unwrap_or_default()));
        }
        // The parameter has a bit for each member that has been written, and those of the required ones are the lowest.
        members.sort_by_key(|(_, is_required)| !is_required);
        let required = members.iter().filter(|(_, is_required)| *is_required).count();
        let has_room = format!("%if not(is_ones([0:{}]))", members.len());
        let has_room = if undeclared.is_some() { "" } else { &has_room };
        let is_complete = if required == 0 { String::new() } else { format!("%if is_ones([0:{required}])") };
        let first = self.rules.parametric_pair(|next, after| {
            let declared = (members.iter().enumerate())
                .map(|(bit, (member, _))| format!("{member} {after}::set_bit({bit}) %if bit_clear({bit})"));
            let all = Vec::from_iter(declared.chain(undeclared.iter().map(|member| format!("{member} {after}::_"))));
            [all.join(" | "), format!("{separator} SPACE? {next}::_ {has_room} | {close} {is_complete}")]
        })?;
        let empty = if required == 0 { format!(" | {close}") } else { String::new() };
        Ok(format!("{open} (SPACE? {first}::0x0{empty})"))
    }

    /// The expression for what follows a key, or `None` if no value fits that `part` of the schema.
    fn value(&mut self, schema: &Schema, part: &Value) -> Result<Option<String>, String> {
        Ok(match (shapes(&schema.root, part).is_empty(), self.is_xml) {
            (true, _) => None,
            (false, true) => Some(typed_value(self.rules, schema, part, self.is_plain)?),
            (false, false) => Some(format!("SPACE? {}", self.rules.rule(schema.rule(part)?)?)),
        })
    }
}
