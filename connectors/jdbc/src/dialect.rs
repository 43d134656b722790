//! Each database product's syntax for identifiers, literals and paging.

use tailrace_codec::value::{Decimal, TimestampValue};
use tailrace_model::{
    Column, DataType, Error, Result, SqlRegion, TypeFamily, map_join, parenthesize, quote_literal, split_regions,
};
use tailrace_sql_source::Dialect;

use self::DatabaseProduct::{Oracle, Phoenix, SqlServer, Standard};
use crate::types;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DatabaseProduct {
    Standard,
    Phoenix,
    Oracle,
    SqlServer,
}

impl DatabaseProduct {
    pub fn from_name(name: &str) -> Result<Self> {
        match name {
            "standard" => Ok(Self::Standard),
            "phoenix" => Ok(Self::Phoenix),
            "oracle" => Ok(Self::Oracle),
            "sqlserver" => Ok(Self::SqlServer),
            _ => Err(Error::usage("`dialect` is one of: standard, phoenix, oracle, sqlserver")),
        }
    }
}

/// Products that treat a backslash in a string literal as an escape character.
const BACKSLASH_ESCAPE_PRODUCTS: [&str; 9] =
    ["phoenix", "mysql", "mariadb", "hive", "spark", "impala", "clickhouse", "snowflake", "redshift"];

pub struct JdbcDialect {
    pub product: DatabaseProduct,
    identifier_quote: String,
    has_backslash_escapes: bool,
    /// The driver's name for the product, in lower case and without spaces.
    product_name: String,
}

impl JdbcDialect {
    /// `product_name` and `identifier_quote` come from the driver's metadata. `configured` overrides detection.
    pub fn new(configured: Option<DatabaseProduct>, product_name: &str, identifier_quote: &str) -> Self {
        let product_name = product_name.to_lowercase().replace(' ', "");
        let is_named = |name: &str| product_name.contains(name);
        let detected_name = ["phoenix", "oracle", "sqlserver"].into_iter().find(|name| is_named(name));
        let product = configured.or_else(|| DatabaseProduct::from_name(detected_name?).ok()).unwrap_or(Standard);
        let has_backslash_escapes = product == Phoenix || BACKSLASH_ESCAPE_PRODUCTS.into_iter().any(is_named);
        let identifier_quote = if identifier_quote.trim().is_empty() { "\"" } else { identifier_quote }.to_owned();
        Self { product, identifier_quote, has_backslash_escapes, product_name }
    }

    /// Escapes `sql` so that a backslash is a literal character, as in standard SQL and so in a job's parameters.
    pub fn escape_backslashes(&self, sql: &str) -> String {
        if self.product == SqlServer {
            // SQL Server removes a backslash and the line break after it, so a second pair is inserted for it to
            // remove. The replacement is not limited to literals, because a bracketed identifier may contain a quote.
            return sql.replace("\\\n", "\\\\\n\n").replace("\\\r\n", "\\\\\r\n\r\n");
        }
        let Some(parts) = split_regions(sql).ok().filter(|_| self.has_backslash_escapes) else { return sql.to_owned() };
        map_join(parts, "", |(region, text)| match region {
            SqlRegion::Literal => text.replace('\\', "\\\\"),
            _ => text.to_owned(),
        })
    }

    /// Returns `query` with any workaround casts applied, and the bridge's value kind for each of `columns`.
    pub fn build_read_query(&self, query: &str, columns: &[Column]) -> (String, Vec<String>) {
        let query = self.escape_backslashes(query);
        let mut kinds = Vec::new();
        let mut has_casts = false;
        let select_list = map_join(columns, ", ", |column| {
            let name = self.quote_identifier(&column.name);
            let kind = types::get_value_kind(&column.data_type);
            let workaround = self.find_workaround_cast(&kind);
            let kind = if self.product == SqlServer && kind == "timestamptz" { "datetimeoffset".into() } else { kind };
            has_casts |= workaround.is_some();
            kinds.push(workaround.map_or(kind, |(_, kind)| kind.to_owned()));
            workaround.map_or_else(|| name.clone(), |(cast, _)| format!("CAST({name} AS {cast})"))
        });
        (if has_casts { format!("SELECT {select_list} FROM {} q", parenthesize(&query)) } else { query }, kinds)
    }

    /// Returns the cast's SQL type and value kind for values that Avatica would corrupt. It truncates a time to
    /// milliseconds and a Phoenix `DATE` to its day, and from the 101st row shifts both by the server's time zone.
    fn find_workaround_cast(&self, kind: &str) -> Option<(&'static str, &'static str)> {
        match (self.product, kind) {
            (Phoenix, "timestamp") => Some(("DECIMAL", "millis")),
            (Phoenix, "real[]") => Some(("DOUBLE ARRAY", "real[]")),
            (Standard, "date" | "time" | "timestamp") if self.product_name.contains("avatica") => {
                Some(("VARCHAR(40)", "text"))
            }
            _ => None,
        }
    }

    fn format_string_literal(&self, text: &str) -> String {
        let text = quote_literal(text);
        if self.product == SqlServer { format!("N{text}") } else { text }
    }

    fn format_time_literal(&self, mut timestamp: TimestampValue, data_type: &DataType) -> String {
        let family = data_type.get_family();
        if self.product == Phoenix && data_type.modifiers.is_empty() {
            // The column is a DATE or a TIME, which has only millisecond precision.
            timestamp.nanoseconds -= timestamp.nanoseconds % 1_000_000;
        }
        let is_in_milliseconds = timestamp.nanoseconds.is_multiple_of(1_000_000);
        let text = TimestampValue { has_time: family != TypeFamily::Date, has_zone: false, ..timestamp }.to_text();
        let is_zoned = family == TypeFamily::Timestamp { is_zoned: true };
        match (self.product, family) {
            // Phoenix returns wrong rows when a DATE column is compared with a TIMESTAMP, but not the reverse.
            (Phoenix, _) if is_in_milliseconds => format!("TO_DATE('{text}')"),
            (Phoenix, _) => format!("TIMESTAMP '{text}'"),
            (Oracle, TypeFamily::Date) => format!("DATE '{text}'"),
            (Oracle, _) if is_zoned => format!("TIMESTAMP '{text} +00:00'"),
            // A TIMESTAMP would keep the index of a DATE from being used.
            (Oracle, _) if timestamp.nanoseconds == 0 => format!("TO_DATE('{text}', 'YYYY-MM-DD HH24:MI:SS')"),
            (Oracle, _) => format!("TIMESTAMP '{text}'"),
            (_, TypeFamily::Date) => format!("CAST('{text}' AS DATE)"),
            (SqlServer, _) if is_zoned => format!("CAST('{text} +00:00' AS datetimeoffset(7))"),
            // An untyped literal takes the column's type. No datetime2 value equals a datetime's 1/300 s ticks.
            (SqlServer, _) if is_in_milliseconds => format!("'{}'", text.replace(' ', "T")),
            (SqlServer, _) => format!("CAST('{text}' AS datetime2(7))"),
            (_, _) if is_zoned => format!("TIMESTAMP WITH TIME ZONE '{text}+00:00'"),
            // A cast would round to the type's default precision.
            _ => format!("{{ts '{text}'}}"),
        }
    }
}

impl Dialect for JdbcDialect {
    fn quote_identifier(&self, name: &str) -> String {
        let quote = self.identifier_quote.as_str();
        let (open, close) = if self.product == SqlServer { ("[", "]") } else { (quote, quote) };
        format!("{open}{}{close}", name.replace(close, &close.repeat(2)))
    }

    fn format_literal(&self, text: &str, data_type: &DataType) -> String {
        let hex = text.strip_prefix("\\x").filter(|hex| hex.bytes().all(|digit| digit.is_ascii_hexdigit()));
        match (data_type.get_family(), TimestampValue::parse(text)) {
            _ if data_type.is_number() && Decimal::parse(text).is_some() => text.trim().to_owned(),
            (TypeFamily::Date | TypeFamily::Timestamp { .. }, Some(time)) => self.format_time_literal(time, data_type),
            (TypeFamily::Bytes, _) if let Some(hex) = hex => match self.product {
                Phoenix => format!("DECODE('{hex}', 'HEX')"),
                Oracle => format!("HEXTORAW('{hex}')"),
                SqlServer => format!("0x{hex}"),
                Standard if self.product_name.contains("postgres") => format!("decode('{hex}', 'hex')"),
                Standard => format!("X'{hex}'"),
            },
            (TypeFamily::Uuid, _) if self.product == SqlServer => {
                format!("CAST({} AS uniqueidentifier)", self.format_string_literal(text))
            }
            _ => self.format_string_literal(text),
        }
    }

    /// [`Self::build_read_query`] casts a column by its name, and an expression has no name.
    fn is_preserved_by_case_expression(&self, data_type: &DataType) -> bool {
        let is_simple = matches!(data_type.get_family(), TypeFamily::Integer(_) | TypeFamily::Date);
        is_simple && !data_type.is_array && self.find_workaround_cast("timestamp").is_none()
    }

    fn get_count_expression(&self) -> &str {
        if self.product == SqlServer { "COUNT_BIG(*)" } else { "COUNT(*)" }
    }

    fn build_offset_clause(&self, offset: u64) -> String {
        match self.product {
            Phoenix => format!("LIMIT 1 OFFSET {offset}"),
            _ => format!("OFFSET {offset} ROWS FETCH NEXT 1 ROWS ONLY"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identifiers_and_literals_are_escaped() {
        let render_sql = |product| {
            let dialect = JdbcDialect::new(None, product, "\"");
            let value = dialect.format_literal("c'\\", &DataType::from_name("text"));
            dialect.escape_backslashes(&format!("{} {value}", dialect.quote_identifier("a]\"b")))
        };
        assert_eq!(render_sql("Oracle"), r#""a]""b" 'c''\'"#);
        assert_eq!(render_sql("Microsoft SQL Server"), r#"[a]]"b] N'c''\'"#);
        assert_eq!(render_sql("Phoenix"), r#""a]""b" 'c''\\'"#);
    }

    #[test]
    fn sql_server_keeps_a_backslash_at_the_end_of_a_line() {
        let dialect = JdbcDialect::new(None, "Microsoft SQL Server", "\"");
        let value = dialect.format_literal("a\\\nb\\\r\nc\\\rd\n", &DataType::from_name("text"));
        assert_eq!(
            dialect.escape_backslashes(&format!("[it's] < {value}")),
            "[it's] < N'a\\\\\n\nb\\\\\r\n\r\nc\\\rd\n'"
        );
    }

    #[test]
    fn literals_use_each_products_documented_syntax() {
        let time = "2024-01-02 03:04:05";
        let uuid = "73114148-1fb7-479e-a4ef-8ca1f522087f";
        let cases = [
            ("Oracle", "timestamp", time.to_owned(), format!("TO_DATE('{time}', 'YYYY-MM-DD HH24:MI:SS')")),
            ("Oracle", "timestamp", format!("{time}.5"), format!("TIMESTAMP '{time}.5'")),
            ("Oracle", "timestamptz", format!("{time}+00"), format!("TIMESTAMP '{time} +00:00'")),
            ("Oracle", "bytea", r"\x00ff".to_owned(), "HEXTORAW('00ff')".to_owned()),
            ("SQL Server", "timestamp", format!("{time}.007"), "'2024-01-02T03:04:05.007'".to_owned()),
            ("SQL Server", "timestamp", format!("{time}.1234567"), format!("CAST('{time}.1234567' AS datetime2(7))")),
            ("SQL Server", "timestamptz", format!("{time}+00"), format!("CAST('{time} +00:00' AS datetimeoffset(7))")),
            ("SQL Server", "uuid", uuid.to_owned(), format!("CAST(N'{uuid}' AS uniqueidentifier)")),
            ("SQL Server", "bytea", r"\x00ff".to_owned(), "0x00ff".to_owned()),
            ("Phoenix", "timestamp", format!("{time}.1234"), format!("TO_DATE('{time}.123')")),
        ];
        for (product, name, text, expected) in cases {
            assert_eq!(JdbcDialect::new(None, product, "").format_literal(&text, &DataType::from_name(name)), expected);
        }
    }
}
