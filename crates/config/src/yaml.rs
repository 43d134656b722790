//! YAML parsing and serialization. Errors give the line number but never quote the line, which may contain a password.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_saphyr::{Error as YamlError, UserMessageFormatter};
use tailrace_model::{Code, Error, Result, format_suggestion, truncate_text};

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    parse_text(text, true)
}

/// Reads `object` as the YAML that it would be in a file.
pub fn from_json_object<T: DeserializeOwned>(object: &serde_json::Map<String, serde_json::Value>) -> Result<T> {
    parse_text(&serde_json::to_string(object)?, false)
}

fn parse_text<T: DeserializeOwned>(text: &str, shows_line: bool) -> Result<T> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        strict_booleans: false,
        budget: serde_saphyr::budget! { max_events: 8_000_000, max_nodes: 4_000_000, enforce_alias_anchor_ratio: false },
    };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let has_nbsp = |line: &str| line.contains(":\u{a0}") || line.trim_start_matches(' ').starts_with('\u{a0}');
        let line_number = text.lines().position(has_nbsp).map(|index| index + 1);
        let hint = line_number.map(|line| format!("; line {line} has a no-break space where YAML needs a plain one"));
        let text = format_error(&error, shows_line).replace("invalid u64", "expected a whole number, without quotes,");
        let cause = error.original_error();
        let is_structural = matches!(cause, YamlError::Unexpected { expected: "mapping start" | "sequence start", .. });
        Error::usage(text + &hint.unwrap_or_default()).with_code(is_structural.then_some(Code::UnexpectedStructure))
    })
}

pub fn to_yaml(value: &impl Serialize) -> String {
    serde_saphyr::to_string(value).expect("plain data serialises")
}

fn format_error(error: &YamlError, shows_line: bool) -> String {
    let (kind, word, valid_names, location) = match error.original_error() {
        YamlError::SerdeUnknownField { field, expected, location } => ("key", field, expected, location),
        YamlError::SerdeUnknownVariant { variant, expected, location } => ("value", variant, expected, location),
        _ => return redact_urls(&error.render_with_formatter(&UserMessageFormatter)),
    };
    let hint = match format_suggestion(word, valid_names.iter().copied()) {
        hint if hint.is_empty() || kind == "value" => format!("; use one of: {}", valid_names.join(", ")),
        hint => hint,
    };
    let line = if shows_line { format!("line {}: ", location.line()) } else { String::new() };
    format!("{line}unknown {kind} \"{}\"{hint}", redact_urls(word))
}

/// Truncates `message` at the first URL, keeping its line number suffix.
fn redact_urls(message: &str) -> String {
    let Some(start) = message.find("://") else { return truncate_text(message, 300) };
    let position = message.rfind(" at line ").filter(|index| *index > start).map_or("", |index| &message[index..]);
    format!("{}://…{position}", truncate_text(&message[..start], 300))
}
