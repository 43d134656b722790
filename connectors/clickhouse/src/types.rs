//! Maps between ClickHouse's column types and Tailrace's.

use std::collections::HashMap;

use tailrace_model::{DataType, TypeFamily};

#[derive(Clone, Debug, PartialEq)]
pub enum ColumnType {
    Nullable(Box<ColumnType>),
    Array(Box<ColumnType>),
    Integer { bytes: usize, is_signed: bool },
    Float32,
    Float64,
    Bool,
    Decimal { precision: u32, scale: u32 },
    Date,
    Date32,
    DateTime,
    DateTime64 { digits: u32 },
    Uuid,
    String,
    FixedString(usize),
    Enum { bytes: usize, values: HashMap<String, i16> },
}

/// Returns a new column's SQL type. ClickHouse arrays cannot be NULL, so an array is text unless `is_configured`.
pub fn choose_sql_type(data_type: &DataType, is_nullable: bool, is_configured: bool) -> String {
    let name = match (data_type.get_family(), &data_type.modifiers[..]) {
        _ if data_type.is_array && is_configured => {
            return format!("Array({})", choose_sql_type(&data_type.get_element_type(), true, true));
        }
        _ if data_type.is_array => "String".to_owned(),
        (TypeFamily::Integer(bits), _) => format!("Int{bits}"),
        (TypeFamily::Real, _) => "Float32".to_owned(),
        (TypeFamily::Double, _) => "Float64".to_owned(),
        (TypeFamily::Boolean, _) => "Bool".to_owned(),
        (TypeFamily::Numeric, [precision, scale]) if *precision <= 76 && (0..=*precision).contains(scale) => {
            format!("Decimal({precision}, {scale})")
        }
        // Sums and averages have no declared precision. A value with more digits is rejected.
        (TypeFamily::Numeric, []) => "Decimal(76, 30)".to_owned(),
        (TypeFamily::Date, _) => "Date32".to_owned(),
        (TypeFamily::Timestamp { .. }, _) => "DateTime64(6, 'UTC')".to_owned(),
        (TypeFamily::Uuid, _) => "UUID".to_owned(),
        _ => "String".to_owned(),
    };
    if is_nullable { format!("Nullable({name})") } else { name }
}

impl ColumnType {
    /// Parses a type name as the server formats it. Returns `None` if Tailrace cannot write the type.
    pub fn parse(text: &str) -> Option<Self> {
        let (name, arguments) = text.strip_suffix(')').and_then(|text| text.split_once('(')).unwrap_or((text, ""));
        let parse_argument = |index: usize| arguments.split(',').nth(index)?.trim().parse::<u32>().ok();
        Some(match name {
            "LowCardinality" => return Self::parse(arguments),
            "Nullable" => Self::Nullable(Self::parse(arguments)?.into()),
            "Array" => Self::Array(Self::parse(arguments).filter(|element| !matches!(element, Self::Array(_)))?.into()),
            "Float32" => Self::Float32,
            "Float64" => Self::Float64,
            "Bool" => Self::Bool,
            "Decimal" => Self::Decimal { precision: parse_argument(0)?, scale: parse_argument(1)? },
            "Date" => Self::Date,
            "Date32" => Self::Date32,
            "DateTime" => Self::DateTime,
            "DateTime64" => Self::DateTime64 { digits: parse_argument(0)? },
            "UUID" => Self::Uuid,
            "String" => Self::String,
            "FixedString" => Self::FixedString(parse_argument(0)? as usize),
            "Enum8" => Self::Enum { bytes: 1, values: parse_enum_values(arguments)? },
            "Enum16" => Self::Enum { bytes: 2, values: parse_enum_values(arguments)? },
            _ => {
                let bits: usize = name.trim_start_matches('U').strip_prefix("Int")?.parse().ok()?;
                Self::Integer { bytes: bits / 8, is_signed: !name.starts_with('U') }
            }
        })
    }

    /// Returns a type with the same or a slightly larger range. The encoder checks the exact range.
    pub fn to_data_type(&self) -> DataType {
        DataType::from_name(match *self {
            Self::Nullable(ref inner) => return inner.to_data_type(),
            Self::Array(ref element) => return DataType { is_array: true, ..element.to_data_type() },
            Self::Integer { bytes, is_signed } => match bytes * if is_signed { 1 } else { 2 } {
                ..=2 => "smallint",
                4 => "integer",
                8 => "bigint",
                _ => return DataType::with_modifiers("numeric", [if bytes == 8 { 20 } else { 78 }, 0]),
            },
            Self::Float32 => "real",
            Self::Float64 => "double precision",
            Self::Bool => "boolean",
            Self::Decimal { precision, scale } => {
                return DataType::with_modifiers("numeric", [precision as i32, scale as i32]);
            }
            Self::Date | Self::Date32 => "date",
            Self::DateTime => return DataType::with_modifiers("timestamptz", [0]),
            Self::DateTime64 { digits } if digits < 6 => return DataType::with_modifiers("timestamptz", [digits as _]),
            Self::DateTime64 { .. } => "timestamptz",
            Self::Uuid => "uuid",
            Self::String | Self::FixedString(_) | Self::Enum { .. } => "text",
        })
    }

    /// An expression for the canonical text of a value. With `as_bytes`, a string is a `bytea`.
    pub fn build_text_expression(&self, value: &str, as_bytes: bool) -> String {
        match self {
            Self::Nullable(inner) => inner.build_text_expression(value, as_bytes),
            Self::Array(element) => format!(
                r#"concat('{{', arrayStringConcat(arrayMap(e -> ifNull(concat('"', replaceAll(replaceAll({}, '\\', '\\\\'), '"', '\\"'), '"'), 'NULL'), {value}), ','), '}}')"#,
                element.build_text_expression("e", as_bytes)
            ),
            Self::Bool => format!("if({value}, 't', if(NOT {value}, 'f', NULL))"),
            Self::DateTime | Self::DateTime64 { .. } => format!("concat(toString({value}, 'UTC'), '+00')"),
            Self::String | Self::FixedString(_) if as_bytes => format!(r"concat('\\x', lower(hex({value})))"),
            Self::Enum { .. } => format!("CAST({value} AS Nullable(String))"),
            _ => format!("toString({value})"),
        }
    }
}

/// Parses a list such as `'a' = 1, 'b\'' = 2`.
fn parse_enum_values(text: &str) -> Option<HashMap<String, i16>> {
    let mut values = HashMap::new();
    let mut characters = text.chars();
    while characters.any(|character| character == '\'') {
        let mut name = String::new();
        loop {
            name.push(match characters.next()? {
                '\'' => break,
                '\\' => match characters.next()? {
                    '0' => '\0',
                    'b' => '\x08',
                    'f' => '\x0c',
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    other => other,
                },
                other => other,
            });
        }
        let number: String = characters.by_ref().take_while(|character| *character != ',').collect();
        values.insert(name, number.trim_matches([' ', '=']).parse().ok()?);
    }
    Some(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn enum_names_are_unescaped() {
        let names = [("b", 1), ("\x08", 2), ("it's, \0\x0c", -3)];
        assert_eq!(
            parse_enum_values(r"'b' = 1, '\b' = 2, 'it\'s, \0\f' = -3"),
            Some(HashMap::from(names.map(|(name, number)| (name.to_owned(), number))))
        );
    }
}
