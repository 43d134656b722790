//! Converts between JSON and canonical text. Values keep their original text, so numbers lose no digits.

mod infer;
mod select;
mod time;
mod value;

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;
use tailrace_model::TypeFamily;

pub use infer::{JsonShape, find_common_type, infer_json_type, infer_text_type};
pub use select::{JsonSelector, SelectedValues};
pub use time::{TimeUnit, UnitVotes, format_timestamp};
pub use value::JsonValueReader;

/// Decodes `bytes` as UTF-8, and strips a byte order mark.
pub fn decode_document(bytes: &[u8]) -> Result<&str, String> {
    let text = simdutf8::basic::from_utf8(bytes).map_err(|_| "it is not JSON in UTF-8".to_owned())?;
    Ok(text.trim_prefix('\u{feff}'))
}

/// Returns the unescaped content of a JSON string, or the original text of any other value.
#[inline(always)]
pub fn unquote_value(json: &str) -> Result<Cow<'_, str>, String> {
    match json.strip_circumfix('"', '"') {
        None => Ok(json.into()),
        Some(text) if memchr::memchr(b'\\', text.as_bytes()).is_none() => Ok(text.into()),
        Some(_) => serde_json::from_str(json).map(Cow::Owned).map_err(|_| "it has an invalid \\u escape".to_owned()),
    }
}

/// Appends the canonical text `value` as JSON. A number that JSON cannot represent, such as `NaN`, becomes a string.
pub fn write_value(json: &mut Vec<u8>, value: Option<&str>, family: TypeFamily) {
    use TypeFamily::*;
    let Some(value) = value else { return json.extend_from_slice(b"null") };
    let is_json = || serde_json::from_str::<&RawValue>(value).is_ok();
    match (family, crate::value::parse_boolean(value)) {
        (Boolean, Some(boolean)) => json.extend_from_slice(if boolean { b"true" } else { b"false" }),
        (Integer(_) | Numeric | Real | Double | Json, _) if is_json() => {
            // In valid JSON, a line break can only be whitespace.
            json.extend(value.bytes().map(|byte| if matches!(byte, b'\n' | b'\r') { b' ' } else { byte }));
        }
        _ => serde_json::to_writer(json, value).expect("writing to a Vec cannot fail"),
    }
}

/// Appends a field's name and its colon.
pub fn write_name(json: &mut Vec<u8>, name: &str) {
    write_value(json, Some(name), TypeFamily::Text);
    json.push(b':');
}

/// A field's name, which is copied only if it has escapes.
#[derive(Deserialize)]
pub struct FieldName<'a>(#[serde(borrow)] pub Cow<'a, str>);
