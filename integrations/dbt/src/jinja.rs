//! Escapes users' names and comments, so that dbt's Jinja templates do not interpret them as code.

use std::collections::HashSet;

use tailrace_model::{ids, map_join, sql_text, to_snake_case};

/// Escapes `text` so that a template renders it unchanged.
pub fn escape_template(text: &str) -> String {
    text.replace('{', "{{ '{' }}")
}

pub fn quote_identifier(name: &str) -> String {
    escape_template(&sql_text::quote_identifier(name))
}

pub fn quote_identifiers(names: &[&str]) -> String {
    escape_template(&sql_text::quote_identifiers(names))
}

pub fn quote_literal(text: &str) -> String {
    escape_template(&sql_text::quote_literal(text))
}

/// Formats `text` as a string literal for Jinja or YAML.
pub fn format_string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

pub fn format_list(texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    format!("[{}]", map_join(texts, ", ", |text| format_string(text.as_ref())))
}

/// Returns `name`, or a prefix of it and a hash of `text` if it is empty, over `max_bytes` long or in `used_names`.
pub fn make_unique_name(name: String, text: &str, max_bytes: usize, used_names: &mut HashSet<String>) -> String {
    if !name.is_empty() && name.len() <= max_bytes && used_names.insert(name.clone()) {
        return name;
    }
    format!("{}_{}", &name[..name.floor_char_boundary(max_bytes - 9)], &ids::hash_json(&text)[..8])
}

pub fn make_unique_snake_case(text: &str, max_bytes: usize, used_names: &mut HashSet<String>) -> String {
    make_unique_name(to_snake_case(text), text, max_bytes, used_names)
}
