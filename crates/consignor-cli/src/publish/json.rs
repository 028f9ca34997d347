//! Validating that a line is one JSON value, and extracting its key and id.

use std::fmt;

use serde::de::{Deserializer as _, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::message::Line;

pub(super) struct LineParser {
    key: Option<FieldPath>,
    id: Option<FieldPath>,
    allows_arrays: bool,
}

struct FieldPath {
    text: String,
    names: Vec<String>,
}

impl LineParser {
    pub(super) fn new(key: Option<&str>, id: Option<&str>, allows_arrays: bool) -> Self {
        Self { key: key.map(FieldPath::new), id: id.map(FieldPath::new), allows_arrays }
    }

    /// Validates `line.text`, and sets `line.key` and `line.id`.
    pub(super) fn parse_fields(&self, line: &mut Line) -> Result<(), String> {
        let text = str::from_utf8(&line.text).map_err(|error| {
            format!("byte {} is not UTF-8; save the file as UTF-8", error.valid_up_to() + 1)
        })?;
        if !self.allows_arrays && text.trim_start().starts_with('[') {
            return Err("this is a JSON array; write one message per line, as `jq -c '.[]'` does, or pass \
                        --arrays if the array is the message"
                .into());
        }
        serde_json::from_str::<IgnoredAny>(text).map_err(|error| format_syntax_error(text, &error))?;
        line.key = self.key.as_ref().map(|path| path.extract_value(text)).transpose()?;
        line.id = self.id.as_ref().map(|path| path.extract_value(text)).transpose()?;
        Ok(())
    }
}

/// Whether an invalid first `line` shows that the whole input has another format. Later lines of such an input can be
/// valid JSON in isolation, and must not be published.
pub(super) fn is_wrong_format(line: &[u8]) -> bool {
    let line = line.trim_ascii();
    let is_truncated = serde_json::from_slice::<IgnoredAny>(line).is_err_and(|error| error.is_eof());
    let continues_on_next_line = is_truncated && matches!(line.last(), Some(b'{' | b'[' | b','));
    continues_on_next_line
        || line.contains(&0)
        || !line.starts_with(b"{") && serde_json::from_slice::<Scalar>(line).is_err()
}

/// Any JSON value that is neither an object nor an array.
#[derive(serde::Deserialize)]
#[serde(untagged)]
#[expect(dead_code, reason = "only whether it parses matters")]
enum Scalar {
    Null(()),
    Bool(bool),
    Number(f64),
    String(String),
}

fn format_syntax_error(text: &str, error: &serde_json::Error) -> String {
    let remedy = if text.contains('\0') {
        "save the file as UTF-8"
    } else if text.contains('\r') {
        "terminate lines with LF or CRLF"
    } else {
        "write one complete value per line, as `jq -c .` does"
    };
    let cause = error.to_string().replace("at line 1 column", "at column");
    format!("not JSON: {cause}; {remedy}")
}

impl FieldPath {
    /// Parses a field name, or a JSON pointer whose segments are all object fields.
    fn new(text: &str) -> Self {
        let names = match text.strip_prefix('/') {
            Some(path) => path.split('/').map(|name| name.replace("~1", "/").replace("~0", "~")).collect(),
            None => vec![text.to_owned()],
        };
        Self { text: text.to_owned(), names }
    }

    /// Returns a string's content, or the source text of a number or a boolean.
    fn extract_value(&self, mut json: &str) -> Result<String, String> {
        let field = &self.text;
        for name in &self.names {
            json = match serde_json::Deserializer::from_str(json).deserialize_map(FieldVisitor(name)) {
                Ok((Some(value), 1)) => value.get(),
                Ok((Some(_), _)) => return Err(format!("the field {field:?} appears twice; remove one")),
                _ if field.contains('.') => {
                    return Err(format!(
                        "there is no field {field:?}; write a nested one as /{}",
                        field.replace('.', "/")
                    ));
                }
                _ => return Err(format!("there is no field {field:?}; check its spelling and letter case")),
            };
        }
        let format_type_error = || format!("the field {field:?} must be a string, a number or a boolean");
        match json.as_bytes().first() {
            Some(b'"') => {
                serde_json::from_str(json).map_err(|error| format!("{}: {error}", format_type_error()))
            }
            Some(b'{' | b'[' | b'n') => Err(format_type_error()),
            _ => Ok(json.to_owned()),
        }
    }
}

/// Finds the field with this name and counts its occurrences, without deserializing the other fields.
struct FieldVisitor<'a>(&'a str);

impl<'de> Visitor<'de> for FieldVisitor<'_> {
    type Value = (Option<&'de RawValue>, usize);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        #[derive(serde::Deserialize)]
        struct Name<'a>(#[serde(borrow)] std::borrow::Cow<'a, str>);

        let mut found = None;
        let mut count = 0;
        while let Some((Name(name), value)) = map.next_entry()? {
            if name == self.0 {
                (found, count) = (Some(value), count + 1);
            }
        }
        Ok((found, count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_key(field: &str, text: &str) -> Result<String, String> {
        let mut line = Line { text: text.to_owned().into(), ..Line::default() };
        LineParser::new(Some(field), None, false).parse_fields(&mut line).map(|()| line.key.unwrap())
    }

    #[test]
    fn a_key_is_a_strings_content_or_a_number_as_written() {
        assert_eq!(parse_key("k", r#"{"x":{"k":1},"\u006b":"a\u00e9"}"#).unwrap(), "aé");
        assert_eq!(
            parse_key("k", r#"{"k": 123456789012345678901234.50}"#).unwrap(),
            "123456789012345678901234.50"
        );
        assert_eq!(parse_key("/a~1b/c", r#"{"a/b":{"c":true}}"#).unwrap(), "true");
    }

    #[test]
    fn a_missing_or_ambiguous_key_is_rejected() {
        for (text, expected) in [
            (r#"{"K":1}"#, "no field"),
            ("7", "no field"),
            (r#"{"k":1,"k":2}"#, "twice"),
            (r#"{"k":null}"#, "must be a string"),
            (r#"{"k":[1]}"#, "must be a string"),
            (r#"{"k":"\ud800"}"#, "must be a string"),
            (r#"{"k":1} {"k":2}"#, "trailing characters at column 9"),
        ] {
            assert!(parse_key("k", text).unwrap_err().contains(expected), "{text}");
        }
    }

    #[test]
    fn deep_nesting_does_not_overflow_the_stack() {
        let deep = format!(r#"{{"x":{}{},"k":1}}"#, "[".repeat(1_000_000), "]".repeat(1_000_000));
        assert_eq!(parse_key("k", &deep).unwrap(), "1");
    }

    #[test]
    fn only_a_first_line_in_another_format_rejects_the_whole_input() {
        for line in ["[", r#"[{"a":1},"#, "[1]", "{", r#"{"orders": ["#, r#"{"a":1,"#, "id,name", "{\0\"\0"] {
            assert!(is_wrong_format(line.as_bytes()), "{line}");
        }
        for line in [r#"{"a":"cut sho"#, r#"{"a":1}}"#, r#"{"lacks":"its key"}"#, "7"] {
            assert!(!is_wrong_format(line.as_bytes()), "{line}");
        }
    }
}
