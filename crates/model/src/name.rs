//! Table names and patterns, in job file syntax.

use std::fmt;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::{Error, Result, is_path, map_join, quote_identifier, split_identifier};

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableName {
    pub schema: Option<String>,
    pub table: String,
}

impl TableName {
    pub fn new(schema: impl Into<String>, table: impl Into<String>) -> Self {
        Self { schema: Some(schema.into()), table: table.into() }
    }

    /// Returns the unquoted name for use as a directory name, in which a dot has no special meaning.
    pub fn to_directory_name(&self) -> String {
        self.schema.as_ref().map_or_else(|| self.table.clone(), |schema| format!("{schema}.{}", self.table))
    }

    /// The name as SQL, quoted.
    pub fn to_sql(&self) -> String {
        map_join(self.schema.iter().chain([&self.table]), ".", |part| quote_identifier(part))
    }
}

/// Formats the name so that it round-trips through [`TablePattern::parse`].
impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format_part = |part: &str, allows_plain: bool| {
            let is_plain = allows_plain && !part.contains(['.', '"', '*', '?', '/']) && part.trim() == part;
            if is_plain { part.to_owned() } else { quote_identifier(part) }
        };
        let Self { schema, table } = self;
        match schema {
            Some(schema) => {
                // Without quotes, `sales.json` would be a file.
                let table = format_part(table, !is_path(&format!(".{table}")));
                write!(f, "{}.{table}", format_part(schema, true))
            }
            None if table.contains('/') && !table.contains(['"', '*', '?']) => f.write_str(table),
            None => f.write_str(&format_part(table, true)),
        }
    }
}

/// `table` or `schema.table`, where a part outside double quotes may use `*` and `?`. A path is one part.
#[derive(Clone, Debug, PartialEq)]
pub struct TablePattern {
    schema: Option<PatternPart>,
    table: PatternPart,
}

#[derive(Clone, Debug, PartialEq)]
struct PatternPart {
    text: String,
    has_wildcard: bool,
}

impl PatternPart {
    fn from_unquoted(text: &str) -> Self {
        Self { text: text.to_owned(), has_wildcard: text.contains(['*', '?']) }
    }

    fn matches(&self, name: &str) -> bool {
        if self.has_wildcard { WildMatch::new(&self.text).matches(name) } else { self.text == name }
    }
}

impl TablePattern {
    pub fn parse(text: &str) -> Result<Self> {
        let hint = "write schema.table, with double quotes around a part that has a dot";
        let name_error = || Error::usage(format!("\"{text}\" is not a table name; {hint}"));
        let mut rest = text.trim();
        if rest.contains('/') && !rest.contains(['"', '\0']) {
            return Ok(Self { schema: None, table: PatternPart::from_unquoted(rest) });
        }
        let mut parts = Vec::new();
        loop {
            let (part, after) = parse_part(rest).filter(|(part, _)| !part.text.is_empty()).ok_or_else(name_error)?;
            parts.push(part);
            if after.is_empty() {
                break;
            }
            rest = after.strip_prefix('.').ok_or_else(name_error)?;
        }
        let table = parts.pop().filter(|_| parts.len() <= 1 && !text.contains('\0')).ok_or_else(name_error)?;
        Ok(Self { schema: parts.pop(), table })
    }

    /// Applies `rewrite` to each part after parsing, so that substituted text cannot add a part or make one a wildcard.
    pub fn try_map(mut self, rewrite: impl Fn(&str) -> Result<String>) -> Result<Self> {
        for part in self.schema.iter_mut().chain([&mut self.table]) {
            part.text = rewrite(&part.text)?;
        }
        Ok(self)
    }

    pub fn has_wildcard(&self) -> bool {
        self.table.has_wildcard || self.schema.as_ref().is_some_and(|schema| schema.has_wildcard)
    }

    pub fn has_schema(&self) -> bool {
        self.schema.is_some()
    }

    /// A pattern without a schema matches in any schema, and the schema `*` also matches a table that has none.
    pub fn matches(&self, name: &TableName) -> bool {
        let matches_schema = |schema: &PatternPart| schema.matches(name.schema.as_deref().unwrap_or_default());
        self.schema.as_ref().is_none_or(matches_schema) && self.table.matches(&name.table)
    }

    pub fn to_table_name(&self) -> TableName {
        TableName { schema: self.schema.as_ref().map(|part| part.text.clone()), table: self.table.text.clone() }
    }
}

fn parse_part(text: &str) -> Option<(PatternPart, &str)> {
    if text.starts_with('"') {
        return split_identifier(text).map(|(text, rest)| (PatternPart { text, has_wildcard: false }, rest));
    }
    let (part, rest) = text.split_at(text.find(['.', '"']).unwrap_or(text.len()));
    Some((PatternPart::from_unquoted(part), rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_with_special_characters_round_trip() {
        for table in ["Order Items", "a.b", "a\"b", "what?", " padded ", "Имя", "a/b", "json"] {
            let name = TableName::new("s", table);
            let pattern = TablePattern::parse(&name.to_string()).unwrap();
            assert_eq!((pattern.to_table_name(), pattern.has_wildcard()), (name, false));
        }
    }

    #[test]
    fn malformed_names_are_rejected() {
        for text in ["", "a.", ".a", "a.b.c", "\"open", "a\"b\"", "\"\""] {
            assert!(TablePattern::parse(text).is_err(), "{text}");
        }
    }
}
