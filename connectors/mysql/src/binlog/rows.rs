//! Decodes the binlog's row images into the same text that a query gives.

use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr};

use encoding_rs::Encoding;
use mysql_async::Value;
use mysql_common::binlog::events::TableMapEvent;
use mysql_common::binlog::value::BinlogValue;
use mysql_common::constants::ColumnType::{self, *};
use mysql_common::io::ParseBuf;
use serde::Deserialize;
use tailrace_codec::value::TimestampValue;
use tailrace_connector_api::{Cell, LogTable, RowImage};
use tailrace_model::{Column, Error, Result, TypeFamily};

use super::definition::TableDefinition;
use super::json::write_json;
use crate::values::write_value;

struct ColumnDecoder {
    /// In the table.
    index: usize,
    column: Column,
    family: TypeFamily,
    sql_type: String,
    encoding: &'static Encoding,
    labels: Vec<String>,
    /// The binlog omits the trailing zero bytes of a fixed-length binary value.
    padded_length: usize,
}

pub struct RowDecoder {
    pub definition: TableDefinition,
    columns: Vec<ColumnDecoder>,
    /// The type and metadata of each column in the latest table map, and whether it is unsigned.
    layout: Vec<(ColumnType, Vec<u8>, bool)>,
    text: Vec<u8>,
}

fn build_decode_error(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason)
}

impl RowDecoder {
    pub fn new(table: &LogTable) -> Result<Self> {
        let definition = TableDefinition::deserialize(&table.definition)?;
        let build_decoder = |column: &Column| {
            let index = definition.columns.iter().position(|other| other.name == column.name)?;
            let defined = &definition.columns[index];
            let padded_length = match defined.sql_type.as_str() {
                "uuid" | "inet6" => 16,
                "inet4" => 4,
                other => {
                    other.strip_prefix("binary(").and_then(|rest| rest.trim_end_matches(')').parse().ok()).unwrap_or(0)
                }
            };
            Some(ColumnDecoder {
                index,
                column: column.clone(),
                family: column.data_type.get_family(),
                sql_type: defined.sql_type.clone(),
                encoding: defined.find_encoding()?,
                labels: defined.parse_labels(),
                padded_length,
            })
        };
        let columns = table.columns.iter().map(build_decoder).collect::<Option<_>>();
        let columns =
            columns.ok_or_else(|| Error::transient("a table's definition changed while it was being planned"))?;
        Ok(Self { definition, columns, layout: Vec::new(), text: Vec::new() })
    }

    /// The map may have more columns than the catalog, which hides those that back an index.
    pub fn set_layout(&mut self, map: &TableMapEvent<'_>) {
        let read_column = |index: usize| {
            let defined = self.definition.columns.get(index);
            let is_unsigned = defined.is_some_and(|column| column.sql_type.contains(" unsigned"));
            Some((
                map.get_column_type(index).ok()??,
                map.get_column_metadata(index).unwrap_or_default().to_vec(),
                is_unsigned,
            ))
        };
        self.layout = (0..map.columns_count() as usize).map(read_column).collect::<Option<_>>().unwrap_or_default();
    }

    /// Decodes the full row image at the start of `data`.
    pub fn decode_row(&mut self, data: &mut &[u8], image: &mut RowImage) -> io::Result<()> {
        if self.layout.len() < self.definition.columns.len() {
            return Err(build_decode_error("its columns are not those of the catalog"));
        }
        let mut buffer = ParseBuf(data);
        let null_bits: &[u8] = buffer.parse(self.layout.len().div_ceil(8))?;
        let mut values = Vec::with_capacity(self.layout.len());
        for (index, (column_type, metadata, is_unsigned)) in self.layout.iter().enumerate() {
            values.push(Some(match column_type {
                _ if null_bits[index / 8] >> (index % 8) & 1 == 1 => BinlogValue::Value(Value::NULL),
                // The library misreads a negative fraction, and a timestamp after 2038.
                MYSQL_TYPE_TIME2 | MYSQL_TYPE_TIMESTAMP2 => {
                    BinlogValue::Value(read_time(&mut buffer, *column_type, metadata[0])?)
                }
                _ => buffer.parse((*column_type, &metadata[..], *is_unsigned, false))?,
            }));
        }
        let remaining_length = buffer.len();
        image.clear();
        for decoder in &self.columns {
            let (column_type, _, is_unsigned) = &self.layout[decoder.index];
            self.text.clear();
            image.push(match values[decoder.index].take().expect("each column is decoded once") {
                BinlogValue::Value(Value::NULL) => Cell::Null,
                BinlogValue::Value(Value::Date(0, 0, 0, 0, 0, 0, 0)) => Cell::ZeroDate,
                BinlogValue::Value(value) => {
                    decoder.write_text(&mut self.text, value, *column_type, *is_unsigned)?;
                    Cell::Text(&self.text)
                }
                BinlogValue::Jsonb(json) => write_json(&mut self.text, json).map(|()| Cell::Text(&self.text))?,
                BinlogValue::JsonDiff(_) => return Err(build_decode_error("it has a partial JSON update")),
            });
        }
        *data = &data[data.len() - remaining_length..];
        Ok(())
    }
}

/// Both types are a big-endian integer part, followed by one byte for every two digits of `precision`. A timestamp is
/// returned as its microseconds since 1970.
fn read_time(buffer: &mut ParseBuf<'_>, column_type: ColumnType, precision: u8) -> io::Result<Value> {
    let fraction_bytes = u32::from(precision.div_ceil(2));
    let fraction_bits = 8 * fraction_bytes;
    let is_duration = column_type == MYSQL_TYPE_TIME2;
    let bytes: &[u8] = buffer.parse(if is_duration { 3 } else { 4 } + fraction_bytes as usize)?;
    let stored = bytes.iter().fold(0, |number, byte| number << 8 | i64::from(*byte));
    let signed = if is_duration { stored - (0x80_0000 << fraction_bits) } else { stored };
    let whole = signed.abs() >> fraction_bits;
    let microseconds = (signed.abs() & ((1 << fraction_bits) - 1)) * 100_i64.pow(3 - fraction_bytes);
    let hours = whole >> 12;
    Ok(match is_duration {
        true => Value::Time(
            signed < 0,
            (hours / 24) as u32,
            (hours % 24) as u8,
            (whole >> 6 & 63) as u8,
            (whole & 63) as u8,
            microseconds as u32,
        ),
        false if stored == 0 => Value::Date(0, 0, 0, 0, 0, 0, 0),
        false => Value::Int(whole * 1_000_000 + microseconds),
    })
}

impl ColumnDecoder {
    fn write_text(
        &self,
        text: &mut Vec<u8>,
        value: Value,
        column_type: ColumnType,
        is_unsigned: bool,
    ) -> io::Result<()> {
        let value = match (column_type, value) {
            (MYSQL_TYPE_TIMESTAMP2, Value::Int(microseconds)) => {
                TimestampValue::from_ticks(microseconds, 1_000_000, true).write(text);
                return Ok(());
            }
            // The library does not extend the sign.
            (MYSQL_TYPE_INT24, Value::Int(bits)) if !is_unsigned => Value::Int(bits << 40 >> 40),
            // A year is stored as its distance from 1900, except for the year 0.
            (MYSQL_TYPE_YEAR, Value::Bytes(digits)) if digits == b"1900" => Value::Int(0),
            (MYSQL_TYPE_ENUM, Value::Int(0)) => return Ok(()),
            (MYSQL_TYPE_ENUM, Value::Int(number)) => {
                let label = self
                    .labels
                    .get(number as usize - 1)
                    .ok_or_else(|| build_decode_error("it has an unknown ENUM value"))?;
                return text.write_all(label.as_bytes());
            }
            (MYSQL_TYPE_SET, Value::Bytes(bits)) => {
                let is_member = |index: usize| bits.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1);
                let members = self.labels.iter().enumerate().filter(|(index, _)| is_member(*index));
                // The server writes no separator after a first member that is empty.
                let labels = members.map(|(_, label)| label.as_str()).skip_while(|label| label.is_empty());
                return text.write_all(Vec::from_iter(labels).join(",").as_bytes());
            }
            (_, Value::Bytes(mut bytes)) if self.padded_length > 0 => {
                bytes.resize(self.padded_length, 0);
                let number = bytes.iter().fold(0_u128, |number, byte| number << 8 | u128::from(*byte));
                match self.sql_type.as_str() {
                    "uuid" => return write!(text, "{}", uuid::Uuid::from_u128(number)),
                    "inet6" => return write_inet6(text, Ipv6Addr::from_bits(number)),
                    "inet4" => return write!(text, "{}", Ipv4Addr::from_bits(number as u32)),
                    _ => Value::Bytes(bytes),
                }
            }
            (_, Value::Bytes(bytes)) if self.encoding != encoding_rs::UTF_8 => {
                let decoded = self.encoding.decode_without_bom_handling_and_without_replacement(&bytes);
                let decoded = decoded.ok_or_else(|| build_decode_error("it has invalid text"))?;
                let characters = decoded.chars().map(|character| correct_character(self.encoding, character));
                return text.write_all(String::from_iter(characters).as_bytes());
            }
            (_, value) => value,
        };
        write_value(text, &value, self.family, &self.column);
        Ok(())
    }
}

/// Unlike Rust, MariaDB also abbreviates a single zero group, and writes an IPv4-compatible address with dots.
fn write_inet6(text: &mut Vec<u8>, address: Ipv6Addr) -> io::Result<()> {
    let groups = address.segments();
    let standard = address.to_string();
    match groups.iter().position(|group| *group == 0).filter(|_| !standard.contains("::")) {
        _ if groups[..6] == [0; 6] && groups[6] != 0 => {
            write!(text, "::{}", Ipv4Addr::from_bits(address.to_bits() as u32))
        }
        Some(index) => {
            let join = |groups: &[u16]| Vec::from_iter(groups.iter().map(|group| format!("{group:x}"))).join(":");
            write!(text, "{}::{}", join(&groups[..index]), join(&groups[index + 1..]))
        }
        None => text.write_all(standard.as_bytes()),
    }
}

/// Returns what the server converts a byte to, where that differs from the Encoding Standard's `character`.
fn correct_character(encoding: &'static encoding_rs::Encoding, character: char) -> char {
    match (encoding.name(), character) {
        ("IBM866", '№') => 'ⁿ',
        ("IBM866", '¤') => '²',
        ("windows-1250" | "windows-1251", '\u{80}'..='\u{9f}') => '?',
        _ => character,
    }
}
