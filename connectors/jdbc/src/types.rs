//! Maps a driver's column metadata to Tailrace's type and to the bridge's value kind.

use tailrace_model::{Column, DataType, TypeFamily};
use tailrace_sql_source::Attribute;

use crate::dialect::DatabaseProduct::{self, Oracle, Phoenix, SqlServer};

const JDBC_ARRAY_TYPE: i32 = 2003;
const MAX_PRECISION: i32 = 1000;

pub fn build_attribute(product: DatabaseProduct, row: [Option<String>; 6]) -> Attribute {
    let [label, type_code, declared_type, precision, scale, is_signed] = row;
    let parse_number = |text: Option<String>| text.and_then(|text| text.parse().ok()).unwrap_or_default();
    // As in `java.sql.Types`.
    let type_code: i32 = parse_number(type_code);
    let type_name = declared_type.as_deref().unwrap_or_default().to_lowercase();
    let is_signed = crate::is_true(&is_signed);
    let data_type = match type_code {
        JDBC_ARRAY_TYPE => map_array_type(product, &type_name),
        _ => map_scalar_type(product, type_code, &type_name, [precision, scale].map(parse_number), is_signed),
    };
    let can_split = !data_type.is_array
        && match data_type.get_family() {
            TypeFamily::Integer(_) | TypeFamily::Numeric | TypeFamily::Uuid => true,
            TypeFamily::Date | TypeFamily::Timestamp { .. } => true,
            // The column must match the product's string literals: CHAR and VARCHAR, or NCHAR and NVARCHAR.
            TypeFamily::Text => match product {
                Oracle => matches!(type_code, 1 | 12) && !type_name.starts_with('n'),
                SqlServer => matches!(type_code, -15 | -9),
                // A driver may report an enum as one of these types.
                _ => matches!(type_code, 1 | 12 | -15 | -9) && !type_name.contains("enum"),
            },
            // BINARY and VARBINARY. Phoenix skips rows below a VARBINARY bound that ends in a zero byte.
            TypeFamily::Bytes => type_code == -2 || (type_code == -3 && product != Phoenix),
            _ => false,
        };
    Attribute { can_split, declared_type, ..Column::new(label.unwrap_or_default(), data_type).into() }
}

/// `name` is the database's own name for the type, in lower case.
fn map_scalar_type(product: DatabaseProduct, type_code: i32, name: &str, size: [i32; 2], is_signed: bool) -> DataType {
    let [precision, scale] = size;
    let is_unsigned = !is_signed && name.contains("unsigned") && product != Phoenix;
    // Phoenix stores nanoseconds, but does not report that scale.
    let digits = if product == Phoenix { 9 } else { scale };
    let is_constrained = (1..=MAX_PRECISION).contains(&precision) && (0..=precision).contains(&scale);
    let build_time_type = |name| DataType::with_modifiers(name, Vec::from_iter((digits > 6).then_some(digits)));
    DataType::from_name(match (product, type_code, name) {
        (_, _, "uuid" | "uniqueidentifier") => "uuid",
        (_, _, "money") if product != SqlServer => "text",
        (Oracle, _, "date") | (Phoenix, 91 | 92, _) => "timestamp",
        (Oracle, 6 | 2, "float") => "numeric",
        (Oracle, 100, _) | (Phoenix, 6, _) | (_, 7, _) => "real",
        (Oracle, 101, _) | (_, 6 | 8, _) => "double precision",
        (Oracle, -101 | -102, _) | (SqlServer, -155, _) | (_, 2014, _) | (_, 93, "timestamptz") => {
            return build_time_type("timestamptz");
        }
        (_, 2013, _) | (_, 92, "timetz") => return build_time_type("timetz"),
        (_, 93, _) => return build_time_type("timestamp"),
        (_, 92, _) => return build_time_type("time"),
        (_, 91, _) => "date",
        (_, -7, _) if !(0..=1).contains(&precision) => "text",
        (_, -7 | 16, _) => "boolean",
        (_, 5, _) if is_unsigned => "integer",
        (_, -6 | 5, _) => "smallint",
        (_, 4, _) if !is_unsigned => "integer",
        (_, -5, _) if is_unsigned => return DataType::with_modifiers("numeric", [20, 0]),
        (_, 4 | -5, _) => "bigint",
        // An unconstrained NUMBER reports no precision and a scale of -127. The scale of a DECFLOAT is meaningless.
        (_, 2 | 3, _) if is_constrained && name != "decfloat" => return DataType::with_modifiers("numeric", size),
        (_, 2 | 3, _) => "numeric",
        (_, -2 | -3 | -4 | 2004, _) | (SqlServer, -157 | -158, _) => "bytea",
        _ => "text",
    })
}

/// JDBC does not give an array's element type, but its name has it: `INTEGER ARRAY`, or PostgreSQL's `_int4`.
fn map_array_type(product: DatabaseProduct, type_name: &str) -> DataType {
    let element = type_name.trim_start_matches('_').trim_start_matches("unsigned_").trim_end_matches(" array");
    let element = element.split('(').next().unwrap_or_default();
    let element = match (product, element) {
        (_, "tinyint") => "smallint",
        (_, "long") => "bigint",
        (_, "binary" | "varbinary" | "binary varying") => "bytea",
        (Phoenix, "date" | "time") => "timestamp",
        (Phoenix, "float") => "real",
        (_, element) => element,
    };
    let element = element.parse().ok().filter(|element| get_value_kind(element) != "text");
    let element = element.unwrap_or_else(|| DataType::from_name("text"));
    DataType { is_array: true, modifiers: if element.has_seconds() { vec![9] } else { Vec::new() }, ..element }
}

/// Returns the name that `bridge/Values.java` uses for `data_type`.
pub fn get_value_kind(data_type: &DataType) -> String {
    let element = match data_type.get_family() {
        TypeFamily::Integer(_) => "integer",
        TypeFamily::Double => "double",
        TypeFamily::Other if data_type.name == "timetz" => "timetz",
        TypeFamily::Json | TypeFamily::Text | TypeFamily::Other => "text",
        _ => &data_type.name,
    };
    format!("{element}{}", if data_type.is_array { "[]" } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_map_as_each_product_documents() {
        let cases = [
            (Oracle, ["2", "NUMBER", "0", "-127"], "numeric"),
            (Oracle, ["2", "NUMBER", "126", "-127"], "numeric"),
            (Oracle, ["2", "NUMBER", "10", "2"], "numeric(10,2)"),
            (Oracle, ["93", "DATE", "7", "0"], "timestamp"),
            (SqlServer, ["93", "datetime2", "27", "7"], "timestamp(7)"),
            (SqlServer, ["-155", "datetimeoffset", "34", "7"], "timestamptz(7)"),
            (SqlServer, ["1", "uniqueidentifier", "36", "0"], "uuid"),
            (Phoenix, ["91", "DATE", "0", "0"], "timestamp"),
            (Phoenix, ["2003", "UNSIGNED_LONG ARRAY", "0", "0"], "bigint[]"),
        ];
        for (product, [code, name, precision, scale], expected) in cases {
            let metadata = ["c", code, name, precision, scale, "t"].map(|text| Some(text.to_owned()));
            assert_eq!(build_attribute(product, metadata).column.data_type.to_string(), expected);
        }
    }

    #[test]
    fn text_column_is_splittable_only_if_literals_sort_identically() {
        let can_split = |product, code, name| {
            build_attribute(product, ["c", code, name, "9", "0", "f"].map(|text| Some(text.to_owned()))).can_split
        };
        assert!(can_split(Oracle, "12", "VARCHAR2") && !can_split(Oracle, "-9", "NVARCHAR2"));
        assert!(can_split(SqlServer, "-9", "nvarchar") && !can_split(SqlServer, "12", "varchar"));
    }
}
