//! Paths into JSON, such as `address.city` and `items[0].sku`.

use serde::{Deserialize, Serialize};

use crate::{Error, Result, map_join, quote_identifier, split_identifier};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PathSegment {
    Field(String),
    /// The field with this exact name or, if there is none, one with the same [`normalize_field_name`] result.
    #[serde(rename = "Alike")]
    FuzzyField(String),
    Index(usize),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JsonPath {
    /// Whether the path starts with `$`, the root of the message.
    pub is_absolute: bool,
    pub segments: Vec<PathSegment>,
}

impl JsonPath {
    pub fn parse(text: &str) -> Result<Self> {
        let hint = "write names joined by dots, such as address.city or items[0].sku";
        let invalid_path_error = || Error::usage(format!("\"{text}\" is not a path; {hint}"));
        let after_root = text.strip_prefix('$').filter(|rest| rest.is_empty() || rest.starts_with(['.', '[']));
        let dotted = if text.starts_with('[') { text.to_owned() } else { format!(".{text}") };
        let mut rest = after_root.unwrap_or(&dotted);
        let mut segments = Vec::new();
        while !rest.is_empty() {
            let (segment, after) = parse_segment(rest).ok_or_else(invalid_path_error)?;
            segments.push(segment);
            rest = after;
        }
        Ok(Self { is_absolute: after_root.is_some(), segments })
    }

    /// Returns the default column name for this path.
    pub fn to_column_name(&self) -> String {
        map_join(&self.segments, "_", |segment| match segment {
            PathSegment::Field(name) | PathSegment::FuzzyField(name) => name.clone(),
            PathSegment::Index(index) => index.to_string(),
        })
    }

    /// Quotes the field `name` if necessary, so that it round-trips through [`Self::parse`].
    pub fn quote_field(name: &str) -> String {
        let is_plain = !name.is_empty() && !name.contains(['.', '[', '"']) && name != "$";
        if is_plain { name.to_owned() } else { quote_identifier(name) }
    }
}

fn parse_segment(text: &str) -> Option<(PathSegment, &str)> {
    if let Some(inside) = text.strip_prefix('[') {
        let (index, rest) = inside.split_once(']')?;
        return Some((PathSegment::Index(index.parse().ok()?), rest));
    }
    let text = text.strip_prefix('.')?;
    if text.starts_with('"') {
        return split_identifier(text).map(|(name, rest)| (PathSegment::Field(name), rest));
    }
    let (name, rest) = text.split_at(text.find(['.', '[']).unwrap_or(text.len()));
    (!name.is_empty()).then(|| (PathSegment::Field(name.to_owned()), rest))
}

/// Lowercases `name` and removes separators, so that `lastName`, `LastName` and `last_name` are equal.
pub fn normalize_field_name(name: &str) -> String {
    name.chars().filter(|c| !"_- ".contains(*c)).flat_map(char::to_lowercase).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_parsed_into_segments() {
        let field = |name: &str| PathSegment::Field(name.to_owned());
        let path = JsonPath::parse("$.items[2].\"a.b\".Имя").unwrap();
        assert_eq!(path.segments, [field("items"), PathSegment::Index(2), field("a.b"), field("Имя")]);
        assert!(path.is_absolute);
        assert_eq!(JsonPath::parse("$id").unwrap(), JsonPath { is_absolute: false, segments: vec![field("$id")] });
        assert_eq!(JsonPath::parse("$").unwrap().segments, []);
        for text in ["", "a.", "a..b", "a[x]", "a[1", "\"a", "a[1]b"] {
            assert!(JsonPath::parse(text).is_err(), "{text}");
        }
    }
}
