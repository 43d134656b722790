//! Formats MySQL's binary JSON exactly as the server does, since a `json` column keeps its text.

use std::io::{self, Write};

use mysql_common::binlog::jsonb::{JsonDom, JsonNumber, JsonScalar, ObjectKey, Value};

/// The server writes a double without an exponent if its decimal exponent is in this range.
const PLAIN_EXPONENTS: std::ops::Range<i32> = -15..15;

const BASE64_LINE_LENGTH: usize = 76;

pub fn write_json(out: &mut Vec<u8>, value: Value<'_>) -> io::Result<()> {
    match &value {
        Value::SmallArray(array) => write_array(out, array.iter()),
        Value::LargeArray(array) => write_array(out, array.iter()),
        Value::SmallObject(object) => write_object(out, object.iter()),
        Value::LargeObject(object) => write_object(out, object.iter()),
        _ => match value.parse()? {
            JsonDom::Scalar(scalar) => write_scalar(out, scalar),
            JsonDom::Container(_) => unreachable!("containers are matched above"),
        },
    }
}

fn write_array<'a>(out: &mut Vec<u8>, elements: impl Iterator<Item = io::Result<Value<'a>>>) -> io::Result<()> {
    out.push(b'[');
    for (index, element) in elements.enumerate() {
        out.extend_from_slice(if index > 0 { b", " } else { b"" });
        write_json(out, element?)?;
    }
    out.write_all(b"]")
}

fn write_object<'a>(
    out: &mut Vec<u8>,
    fields: impl Iterator<Item = io::Result<(ObjectKey<'a>, Value<'a>)>>,
) -> io::Result<()> {
    out.push(b'{');
    for (index, field) in fields.enumerate() {
        let (key, value) = field?;
        out.extend_from_slice(if index > 0 { b", " } else { b"" });
        serde_json::to_writer(&mut *out, &key.value())?;
        out.extend_from_slice(b": ");
        write_json(out, value)?;
    }
    out.write_all(b"}")
}

fn write_scalar(out: &mut Vec<u8>, scalar: JsonScalar) -> io::Result<()> {
    match scalar {
        JsonScalar::Null => write!(out, "null"),
        JsonScalar::Boolean(value) => write!(out, "{value}"),
        JsonScalar::String(text) => Ok(serde_json::to_writer(out, &text)?),
        JsonScalar::DateTime(time) => write!(out, "\"{time:.6}\""),
        JsonScalar::Number(JsonNumber::Int(value)) => write!(out, "{value}"),
        JsonScalar::Number(JsonNumber::Uint(value)) => write!(out, "{value}"),
        JsonScalar::Number(JsonNumber::Decimal(value)) => write!(out, "{value}"),
        JsonScalar::Number(JsonNumber::Double(value)) => {
            let scientific = format!("{value:e}");
            let exponent = scientific.rsplit('e').next().and_then(|exponent| exponent.parse().ok()).unwrap_or(0);
            match value.fract() == 0.0 {
                true if PLAIN_EXPONENTS.contains(&exponent) => write!(out, "{value:.1}"),
                false if exponent >= PLAIN_EXPONENTS.start => write!(out, "{value}"),
                _ => write!(out, "{scientific}"),
            }
        }
        JsonScalar::Opaque(opaque) => {
            let text = opaque.to_string();
            let (prefix, base64) = text.rsplit_once(':').unwrap_or_default();
            let lines = base64.as_bytes().chunks(BASE64_LINE_LENGTH).collect::<Vec<_>>().join(&b"\\n"[..]);
            out.extend([b"\"", prefix.as_bytes(), b":", &lines, b"\""].concat());
            Ok(())
        }
    }
}
