//! The `tojson` template filter. Models were trained on the output of Python's `json.dumps`, so this matches it, except
//! that `indent` is at most 16 and that NaN and infinity become `null`.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

use super::special_tokens::MARK;

pub fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let (item_separator, key_separator) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([item, key]) => (item.clone(), key.clone()),
        _ => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    let invalid = |error: serde_json::Error| Error::new(ErrorKind::InvalidOperation, error.to_string());
    let mut json = serde_json::to_value(value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    let mut writer = Writer { indent, item_separator, key_separator, ensure_ascii, out: String::new() };
    writer.value(&json, 0);
    Ok(writer.out)
}

/// Python's `json.dumps`, with `ensure_ascii` off.
pub fn dumps(value: &Value) -> String {
    let (item_separator, key_separator) = (", ".into(), ": ".into());
    let mut writer = Writer { indent: None, item_separator, key_separator, ensure_ascii: false, out: String::new() };
    writer.value(value, 0);
    writer.out
}

/// Formats a finite float as Python's `repr` does.
pub fn float(value: f64) -> String {
    // Rust's `Debug` switches to an exponent at the same magnitudes, but omits the exponent's plus sign and zero
    // padding.
    let text = format!("{value:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

/// An entry of an object, or an element of an array, which has no key.
type Item<'a> = (Option<&'a String>, &'a Value);

/// The options of `json.dumps`, and the text so far.
struct Writer {
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
    ensure_ascii: bool,
    out: String,
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) {
        match value {
            Value::String(text) => self.string(text),
            Value::Array(items) => self.items(['[', ']'], items.iter().map(|item| (None, item)), depth),
            Value::Object(map) => self.items(['{', '}'], map.iter().map(|(key, item)| (Some(key), item)), depth),
            _ => self.out += &value.as_f64().filter(|_| value.is_f64()).map_or_else(|| value.to_string(), float),
        }
    }

    fn items<'a>(&mut self, [open, close]: [char; 2], items: impl Iterator<Item = Item<'a>>, depth: usize) {
        let mut is_empty = true;
        self.out.push(open);
        for (key, item) in items {
            self.out += if std::mem::take(&mut is_empty) { "" } else { &self.item_separator };
            self.new_line(depth + 1);
            if let Some(key) = key {
                self.string(key);
                self.out += &self.key_separator;
            }
            self.value(item, depth + 1);
        }
        if !is_empty {
            self.new_line(depth);
        }
        self.out.push(close);
    }

    fn string(&mut self, text: &str) {
        for character in Value::from(text).to_string().chars() {
            if self.ensure_ascii && character >= '\x7f' && character != MARK {
                self.out.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.out.push(character);
            }
        }
    }

    fn new_line(&mut self, depth: usize) {
        self.out.extend(self.indent.map(|indent| format!("\n{}", " ".repeat(indent.min(16) * depth))));
    }
}
