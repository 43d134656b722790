//! The value types of job keys.

use std::borrow::Cow;
use std::fmt;

use indexmap::IndexMap;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::SeqAccessDeserializer;
use serde::de::{Error as _, IntoDeserializer, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::text_or_map::{self, TextOrMap};
use crate::{Column, DataType};

macro_rules! choices {
    ($($name:ident { $default:ident, $($variant:ident),* })*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "snake_case")]
        pub enum $name { #[default] $default, $($variant),* }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}

choices! {
    LoadMode { Replace, Append, Merge, DeleteInsert, History }
    ReplaceBy { Delete, Truncate }
    Consistency { Snapshot, PerSplit }
    Storage { Heap, Row, Column }
    LoadPath { Auto, Copy, Segments, Native }
    SchemaChanges { Add, Follow, Fail, Recreate }
    Format { Parquet, Csv, Jsonl }
    Compression { None, Snappy, Gzip, Zstd }
    EpochUnit { Seconds, Milliseconds, Microseconds, Nanoseconds, Days }
    MultipleFiles { Parts, Newest }
}

/// One unit for all time columns, or a unit by column name.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum EpochUnits {
    All(EpochUnit),
    ByColumn(IndexMap<String, EpochUnit>),
}

impl EpochUnits {
    pub fn get_unit(&self, column: &str) -> Option<EpochUnit> {
        match self {
            Self::All(unit) => Some(*unit),
            Self::ByColumn(units) => units.get(column).copied(),
        }
    }

    pub fn list_columns(&self) -> impl Iterator<Item = &String> {
        if let Self::ByColumn(units) = self { Some(units.keys()) } else { None }.into_iter().flatten()
    }
}

impl<'de> Deserialize<'de> for EpochUnits {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match text_or_map::deserialize(deserializer, "a unit such as milliseconds, or a map from column to unit")? {
            TextOrMap::Text(unit) => EpochUnit::deserialize(unit.into_deserializer()).map(Self::All),
            TextOrMap::Map(units) => Ok(Self::ByColumn(units)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AuditColumn {
    #[serde(rename = "_loaded_at")]
    LoadedAt,
    #[serde(rename = "_run_id")]
    RunId,
    /// Set by the file source, since it differs between the rows of a load.
    #[serde(rename = "_file")]
    File,
}

impl AuditColumn {
    /// In the order of the variants.
    pub const NAMES: [&'static str; 3] = ["_loaded_at", "_run_id", "_file"];

    pub fn to_column(self) -> Column {
        let data_type = if self == Self::LoadedAt { "timestamptz" } else { "text" };
        Column::new(Self::NAMES[self as usize], DataType::from_name(data_type))
    }
}

macro_rules! schema {
    ($type:ty, $schema:tt) => {
        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    };
}

/// What a load does with the target's rows that the source no longer has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Deletes {
    /// `false`.
    Ignore,
    /// `true`.
    Apply,
    Mark,
}

schema!(Deletes, { "enum": [true, false, "mark"] });

impl Serialize for Deletes {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Mark => serializer.serialize_str("mark"),
            _ => serializer.serialize_bool(*self == Self::Apply),
        }
    }
}

impl<'de> Deserialize<'de> for Deletes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Scalars::deserialize(deserializer)?.0.join(",").to_lowercase().as_str() {
            "mark" => Ok(Self::Mark),
            // YAML's spellings of a boolean.
            "true" | "yes" | "y" | "on" => Ok(Self::Apply),
            "false" | "no" | "n" | "off" => Ok(Self::Ignore),
            _ => Err(D::Error::custom("expected true, false or mark")),
        }
    }
}

/// A value that preserves its original text, so that `007` and `1.10` keep their digits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Scalar(pub String);

schema!(Scalar, { "type": ["string", "number", "boolean"] });

/// A JSON scalar without quotes, or a list of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "serde_json::Value")]
pub struct Scalars(pub Vec<String>);

schema!(Scalars, { "type": ["string", "number", "boolean", "array"] });

impl From<serde_json::Value> for Scalars {
    fn from(value: serde_json::Value) -> Self {
        let values = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        Self(values.iter().map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned)).collect())
    }
}

/// A string, or a list of strings.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum SelectList {
    Sql(String),
    Columns(Vec<String>),
}

impl<'de> Deserialize<'de> for SelectList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct OneOrMany;
        impl<'de> Visitor<'de> for OneOrMany {
            type Value = SelectList;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a text or a list of texts")
            }

            fn visit_str<E>(self, text: &str) -> Result<SelectList, E> {
                Ok(SelectList::Sql(text.to_owned()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<SelectList, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items)).map(SelectList::Columns)
            }
        }
        deserializer.deserialize_any(OneOrMany)
    }
}

/// A list of strings. A single item may be written without the list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "SelectList")]
pub struct StringList(pub Vec<String>);

schema!(StringList, { "type": ["string", "array"], "items": { "type": "string" } });

impl From<SelectList> for StringList {
    fn from(texts: SelectList) -> Self {
        match texts {
            SelectList::Sql(text) => Self(vec![text]),
            SelectList::Columns(texts) => Self(texts),
        }
    }
}

impl StringList {
    pub fn as_slice_or_empty(names: &Option<Self>) -> &[String] {
        names.as_ref().map_or(&[], |names| &names.0)
    }
}

/// A fraction from 0 to 1, written `0.05` or `5%`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fraction(pub f64);

schema!(Fraction, { "type": ["string", "number"] });

impl Fraction {
    fn parse(text: &str) -> Option<Self> {
        let (number, divisor) = text.strip_suffix('%').map_or((text, 1.0), |percent| (percent.trim(), 100.0));
        let fraction = number.parse::<f64>().ok()? / divisor;
        (0.0..=1.0).contains(&fraction).then_some(Self(fraction))
    }
}

impl fmt::Display for Fraction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", (self.0 * 1e10).round() / 1e8)
    }
}

/// A row count, or a fraction of all rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RejectLimit {
    Rows(u64),
    Fraction(Fraction),
    /// A topic's default.
    OnePercentOrHundred,
}

schema!(RejectLimit, { "type": ["string", "number"] });

impl RejectLimit {
    pub fn permits(self, rejected_count: u64, total_row_count: u64) -> bool {
        match self {
            Self::Rows(max_rows) => rejected_count <= max_rows,
            Self::Fraction(fraction) => rejected_count as f64 <= fraction.0 * total_row_count as f64 + 1e-9,
            Self::OnePercentOrHundred => rejected_count <= (total_row_count / 100).max(100),
        }
    }

    pub fn is_zero(self) -> bool {
        matches!(self, Self::Rows(0) | Self::Fraction(Fraction(0.0)))
    }

    fn parse(text: &str) -> Option<Self> {
        text.parse().ok().map(Self::Rows).or_else(|| Fraction::parse(text).map(Self::Fraction))
    }
}

impl fmt::Display for RejectLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rows(rows) => rows.fmt(f),
            Self::Fraction(fraction) => fraction.fmt(f),
            Self::OnePercentOrHundred => f.write_str("1%, and at least 100"),
        }
    }
}

macro_rules! as_text {
    ($type:ty, $expected:literal) => {
        impl Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Self::parse(&String::deserialize(deserializer)?).ok_or_else(|| D::Error::custom($expected))
            }
        }
    };
}

as_text!(Fraction, "expected a share such as 10% or 0.1");
as_text!(RejectLimit, "expected a number of rows, or a share such as 1%");
