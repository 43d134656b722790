//! Column types. Type names and canonical text follow PostgreSQL, regardless of the source.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, map_join};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    #[serde(rename = "type")]
    pub data_type: DataType,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DataType {
    /// The canonical short name, such as `varchar` or `timestamptz`.
    pub name: String,
    /// Length, precision or scale.
    pub modifiers: Vec<i32>,
    #[serde(rename = "array")]
    pub is_array: bool,
}

/// A group of types whose text is parsed the same way. `Integer` has its width in bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TypeFamily {
    Boolean,
    Integer(u32),
    Real,
    Double,
    Numeric,
    Date,
    Time,
    Timestamp { is_zoned: bool },
    Bytes,
    Json,
    Uuid,
    Text,
    Other,
}

impl Column {
    pub fn new(name: impl Into<String>, data_type: DataType) -> Self {
        Self { name: name.into(), data_type }
    }
}

const ALIASES: [(&str, &str); 19] = [
    ("int2", "smallint"),
    ("int", "integer"),
    ("int4", "integer"),
    ("int8", "bigint"),
    ("decimal", "numeric"),
    ("float4", "real"),
    ("float", "double precision"),
    ("float8", "double precision"),
    ("double", "double precision"),
    ("bool", "boolean"),
    ("character varying", "varchar"),
    ("character", "char"),
    ("bit varying", "varbit"),
    ("timestamp without time zone", "timestamp"),
    ("timestamp with time zone", "timestamptz"),
    ("time without time zone", "time"),
    ("time with time zone", "timetz"),
    ("\"bit\"", "varbit"),
    ("bpchar", "text"),
];

const INTERVAL_FIELDS: [&str; 7] = ["year", "month", "day", "hour", "minute", "second", "to"];

impl DataType {
    pub fn from_name(name: &str) -> Self {
        Self { name: name.to_owned(), modifiers: Vec::new(), is_array: false }
    }

    pub fn with_modifiers(name: &str, modifiers: impl Into<Vec<i32>>) -> Self {
        Self { modifiers: modifiers.into(), ..Self::from_name(name) }
    }

    /// Returns the family of the type or, for an array, of its element type.
    pub fn get_family(&self) -> TypeFamily {
        match self.name.as_str() {
            "boolean" => TypeFamily::Boolean,
            "real" => TypeFamily::Real,
            "double precision" => TypeFamily::Double,
            "numeric" => TypeFamily::Numeric,
            "date" => TypeFamily::Date,
            "time" => TypeFamily::Time,
            name @ ("timestamp" | "timestamptz") => TypeFamily::Timestamp { is_zoned: name == "timestamptz" },
            "bytea" => TypeFamily::Bytes,
            "json" | "jsonb" => TypeFamily::Json,
            "uuid" => TypeFamily::Uuid,
            _ if self.is_text() => TypeFamily::Text,
            _ => self.get_integer_bits().map_or(TypeFamily::Other, TypeFamily::Integer),
        }
    }

    /// Returns `text`, or `text[]` if this is an array type.
    pub fn as_text(&self) -> Self {
        Self { is_array: self.is_array, ..Self::from_name("text") }
    }

    pub fn get_element_type(&self) -> Self {
        Self { is_array: false, ..self.clone() }
    }

    pub fn is_text(&self) -> bool {
        matches!(self.name.as_str(), "text" | "varchar" | "char")
    }

    pub fn is_float(&self) -> bool {
        matches!(self.name.as_str(), "real" | "double precision")
    }

    pub fn is_number(&self) -> bool {
        self.get_integer_bits().is_some() || self.name == "numeric" || self.is_float()
    }

    pub fn is_interval(&self) -> bool {
        self.name.split(' ').next() == Some("interval")
    }

    /// Whether values have fractional seconds, whose precision the modifier limits.
    pub fn has_seconds(&self) -> bool {
        matches!(self.name.as_str(), "timestamp" | "timestamptz" | "time" | "timetz") || self.is_interval()
    }

    pub fn get_time_precision(&self) -> i32 {
        self.modifiers.first().map_or(6, |digits| (*digits).min(6))
    }

    pub fn get_integer_bits(&self) -> Option<u32> {
        match self.name.as_str() {
            "smallint" => Some(16),
            "integer" => Some(32),
            "bigint" => Some(64),
            _ => None,
        }
    }

    /// Returns the maximum digit counts before and after the decimal point, for an integer or a bounded `numeric`.
    pub fn get_digit_counts(&self) -> Option<(i32, i32)> {
        match (self.name.as_str(), self.modifiers.as_slice()) {
            ("smallint", _) => Some((5, 0)),
            ("integer", _) => Some((10, 0)),
            ("bigint", _) => Some((19, 0)),
            ("numeric", [precision, scale]) => Some((precision - scale, *scale)),
            _ => None,
        }
    }

    /// Whether this type can represent every value of `other` without loss.
    pub fn can_represent(&self, other: &Self) -> bool {
        if self == other || (self.is_text() && self.modifiers.is_empty() && (!self.is_array || other.is_array)) {
            return true;
        }
        if self.is_array != other.is_array {
            return false;
        }
        let required_length = other.modifiers.first();
        let is_long_enough = self.modifiers.first().is_none_or(|length| required_length.is_some_and(|n| length >= n));
        let is_precise_enough = self.get_time_precision() >= other.get_time_precision();
        match (self.name.as_str(), other.name.as_str()) {
            ("varchar", "varchar" | "char") | ("char", "char") | ("varbit", "varbit" | "bit") => is_long_enough,
            ("numeric", _) => match (self.get_digit_counts(), other.get_digit_counts()) {
                (None, _) => other.is_number(),
                (Some(capacity), Some(required)) => capacity.0 >= required.0 && capacity.1 >= required.1,
                (Some(_), None) => false,
            },
            ("double precision", "real" | "smallint" | "integer") | ("real", "smallint") => true,
            ("timestamp", "date") | ("json", "jsonb") | ("inet", "cidr") => true,
            ("interval", _) if other.is_interval() => is_precise_enough,
            (name, _) if self.has_seconds() => name == other.name && is_precise_enough,
            _ => other.get_integer_bits().is_some_and(|required| self.get_integer_bits() >= Some(required)),
        }
    }

    /// Returns a type of the same family that can represent the values of both `self` and `other`, if one exists.
    pub fn find_wider_type(&self, other: &Self) -> Option<Self> {
        let is_same_family = self.is_text() == other.is_text();
        let is_exact = |data_type: &Self| data_type.is_number() && !data_type.is_float();
        if self.is_array != other.is_array || !is_same_family || self.is_float() != other.is_float() {
            return None;
        }
        if other.can_represent(self) {
            return Some(other.clone());
        }
        if !(is_exact(self) && is_exact(other)) {
            return self.is_text().then(|| self.as_text());
        }
        let digit_counts = self.get_digit_counts().zip(other.get_digit_counts());
        let modifiers = digit_counts.map(|(a, b)| vec![a.0.max(b.0) + a.1.max(b.1), a.1.max(b.1)]);
        Some(Self { name: "numeric".to_owned(), modifiers: modifiers.unwrap_or_default(), is_array: self.is_array })
    }
}

/// Accepts only a type name, so the result is safe to interpolate into DDL.
impl FromStr for DataType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let type_error = || Error::usage(format!("\"{text}\" is not a type; write one such as text or numeric(15,2)"));
        let lowercase = text.trim().to_lowercase();
        let element = lowercase.trim_end_matches("[]");
        let (words, mut modifiers) = match element.split_once('(') {
            None => (element.to_owned(), Vec::new()),
            Some((before, rest)) => {
                let (modifier_list, after) = rest.split_once(')').ok_or_else(type_error)?;
                let parse_number = |text: &str| text.trim().parse::<i32>().ok().filter(|n| n.unsigned_abs() < 1 << 27);
                let modifiers: Option<_> = modifier_list.split(',').map(parse_number).collect();
                (format!("{before} {after}"), modifiers.ok_or_else(type_error)?)
            }
        };
        let normalized = map_join(words.split_whitespace(), " ", str::to_owned);
        let name = match (normalized.as_str(), modifiers.as_slice()) {
            ("bpchar", [_]) => "char",
            ("float", [..=24]) => "real",
            ("float", [_]) => "double precision",
            (name, _) => ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, canonical)| canonical),
        };
        let is_word = |word: &str| word.chars().all(|c| c.is_alphanumeric() || c == '_');
        let is_identifier = |word: &str| word.starts_with(|c: char| c.is_alphabetic() || c == '_') && is_word(word);
        let is_valid = match name.strip_prefix("interval ") {
            Some(fields) => fields.split(' ').all(|field| INTERVAL_FIELDS.contains(&field)),
            None => matches!(name, "double precision" | "\"char\"") || name.split('.').all(is_identifier),
        };
        match (name, modifiers.len()) {
            _ if !is_valid => return Err(type_error()),
            ("numeric", 1) => modifiers.push(0),
            ("char" | "bit", 0) => modifiers.push(1),
            ("real" | "double precision", _) => modifiers.clear(),
            _ => {}
        }
        Ok(Self { name: name.to_owned(), modifiers, is_array: element.len() < lowercase.len() })
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        if !self.modifiers.is_empty() {
            write!(f, "({})", map_join(&self.modifiers, ",", i32::to_string))?;
        }
        f.write_str(if self.is_array { "[]" } else { "" })
    }
}

impl TryFrom<String> for DataType {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<DataType> for String {
    fn from(data_type: DataType) -> Self {
        data_type.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_type(text: &str) -> DataType {
        text.parse().unwrap()
    }

    #[test]
    fn type_aliases_are_normalized() {
        assert_eq!(parse_type("timestamp(3) with time zone[]").to_string(), "timestamptz(3)[]");
        assert_eq!(parse_type("DECIMAL( 10 )").to_string(), "numeric(10,0)");
        assert_eq!(parse_type("character").to_string(), "char(1)");
        assert_eq!(parse_type("interval day to second(2)").to_string(), "interval day to second(2)");
    }

    #[test]
    fn invalid_type_names_are_rejected() {
        for text in ["", "int; drop table t", "int not null", "text default 'x'", "numeric(a)", "int(", "a b"] {
            assert!(text.parse::<DataType>().is_err(), "{text}");
        }
    }

    #[test]
    fn type_can_represent_only_narrower_types() {
        let pairs = [
            ("bigint", "integer"),
            ("numeric(19,0)", "bigint"),
            ("numeric", "numeric(10,2)"),
            ("text", "varchar(5)"),
            ("varchar(6)[]", "varchar(5)[]"),
            ("timestamp", "timestamp(3)"),
            ("double precision", "real"),
            ("text", "uuid"),
        ];
        for (wide, narrow) in pairs {
            assert!(
                parse_type(wide).can_represent(&parse_type(narrow))
                    && !parse_type(narrow).can_represent(&parse_type(wide)),
                "{wide} {narrow}"
            );
        }
        assert!(!parse_type("timestamp").can_represent(&parse_type("timestamptz")));
        assert!(!parse_type("double precision").can_represent(&parse_type("bigint")));
    }

    #[test]
    fn widening_preserves_type_family() {
        assert_eq!(
            parse_type("numeric(10,4)").find_wider_type(&parse_type("numeric(12,2)")),
            Some(parse_type("numeric(14,4)"))
        );
        assert_eq!(parse_type("varchar(5)").find_wider_type(&parse_type("text")), Some(parse_type("text")));
        assert_eq!(parse_type("integer").find_wider_type(&parse_type("text")), None);
        assert_eq!(parse_type("integer").find_wider_type(&parse_type("double precision")), None);
    }
}
