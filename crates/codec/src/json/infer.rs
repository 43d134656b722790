//! Infers columns that can represent a sample of JSON documents without loss.

use indexmap::IndexMap;
use serde_json::value::RawValue;
use tailrace_model::JsonPath;

use super::unquote_value;
use crate::value::{self, TimestampValue};

/// Objects that exceed this depth or field count are not flattened, since their field names are likely to be data.
const MAX_DEPTH: usize = 3;
const MAX_FIELDS: usize = 50;
const MAX_COLUMNS: usize = 1000;

/// The types observed at one JSON path.
#[derive(Default)]
pub struct JsonShape {
    /// The type of the values that are not objects.
    scalar_type: Option<&'static str>,
    fields: Option<IndexMap<String, JsonShape>>,
}

impl JsonShape {
    pub fn add(&mut self, json: &str) {
        self.add_at_depth(json, 0);
    }

    fn add_at_depth(&mut self, json: &str, depth: usize) {
        let object = serde_json::from_str::<IndexMap<String, &RawValue>>(json).ok().filter(|_| depth < MAX_DEPTH);
        if let Some(object) = object {
            let fields = self.fields.get_or_insert_default();
            for (name, value) in object {
                if fields.len() <= MAX_COLUMNS || fields.contains_key(&name) {
                    fields.entry(name).or_default().add_at_depth(value.get(), depth + 1);
                }
            }
        } else if json != "null" {
            let value_type = infer_json_type(json);
            self.scalar_type = Some(find_common_type(self.scalar_type.unwrap_or(value_type), value_type));
        }
    }

    /// Returns each field's name, and whether all its values were objects.
    pub fn list_fields(&self) -> impl Iterator<Item = (&String, bool)> {
        self.fields.iter().flatten().map(|(name, field)| (name, field.fields.is_some() && field.scalar_type.is_none()))
    }

    /// Returns each column's path and type, or an empty list if there are too many columns to flatten the documents.
    pub fn infer_columns(&self) -> Vec<(String, &'static str)> {
        let mut columns = Vec::new();
        for (name, field) in self.fields.iter().flatten() {
            field.add_columns(JsonPath::quote_field(name), &mut columns);
        }
        if columns.len() > MAX_COLUMNS { Vec::new() } else { columns }
    }

    fn add_columns(&self, path: String, columns: &mut Vec<(String, &'static str)>) {
        match (&self.fields, self.scalar_type) {
            (None, scalar) => columns.push((path, scalar.unwrap_or("text"))),
            (Some(fields), None) if (1..=MAX_FIELDS).contains(&fields.len()) => {
                for (name, field) in fields {
                    field.add_columns(format!("{path}.{}", JsonPath::quote_field(name)), columns);
                }
            }
            (Some(_), _) => columns.push((path, "jsonb")),
        }
    }
}

/// Returns the narrowest type that can represent the value `json`.
pub fn infer_json_type(json: &str) -> &'static str {
    match json.as_bytes()[0] {
        b'{' | b'[' => "jsonb",
        b't' | b'f' => "boolean",
        b'"' => infer_text_type(&unquote_value(json).unwrap_or_default()),
        _ if json.parse::<i64>().is_ok() => "bigint",
        _ => "numeric",
    }
}

/// Returns the type of `text` if it is a date, a timestamp or a UUID, and otherwise the type `text`.
pub fn infer_text_type(text: &str) -> &'static str {
    match TimestampValue::parse(text).filter(|timestamp| timestamp.to_ticks(6).is_some()) {
        Some(TimestampValue { has_zone: true, .. }) => "timestamptz",
        Some(TimestampValue { has_time: true, .. }) => "timestamp",
        Some(_) => "date",
        None if value::parse_uuid(text).is_some() => "uuid",
        None => "text",
    }
}

pub fn find_common_type<'a>(left: &'a str, right: &'a str) -> &'a str {
    match (left.min(right), left.max(right)) {
        _ if left == right => left,
        ("bigint", "numeric") => "numeric",
        ("date", "timestamp") => "timestamp",
        ("jsonb", _) | (_, "jsonb") => "jsonb",
        _ => "text",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inferred_types_represent_every_sampled_value() {
        let mut shape = JsonShape::default();
        shape
            .add(r#"{"n":1,"code":"007","at":"2024-01-01T00:00:00Z","a.b":{"c":true},"mixed":{},"fine":"2024-01-01"}"#);
        shape.add(r#"{"n":1.5,"code":7,"at":null,"mixed":1,"fine":"2024-01-01T00:00:00.123456789"}"#);
        let types = [
            ("n", "numeric"),
            ("code", "text"),
            ("at", "timestamptz"),
            ("\"a.b\".c", "boolean"),
            ("mixed", "jsonb"),
            ("fine", "text"),
        ];
        assert_eq!(shape.infer_columns(), types.map(|(path, data_type)| (path.to_owned(), data_type)));
    }
}
