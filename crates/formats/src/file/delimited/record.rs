//! Parses one delimited record. Unlike the CSV libraries, tells `""` from an empty field and detects unbalanced quotes.

use std::borrow::Cow;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::file::MAX_FILE_COLUMNS;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct CsvSyntax<'a> {
    /// Not empty.
    #[serde(skip)]
    pub delimiter: &'a [u8],
    pub quote: Option<u8>,
    /// Applies inside quotes or, if `quote` is `None`, everywhere.
    pub escape: Option<u8>,
}

#[derive(Clone)]
pub struct CsvField {
    byte_range: Range<usize>,
    pub is_quoted: bool,
    /// Whether it has doubled quotes or escapes.
    needs_decoding: bool,
}

#[derive(Clone, Default)]
pub struct CsvRecord {
    pub fields: Vec<CsvField>,
    /// Length in bytes, including the line terminator.
    pub length: usize,
    /// Number of line breaks inside field values.
    pub embedded_line_breaks: u64,
    /// Whether a quote in it is never closed, or is followed by more text.
    pub is_malformed: bool,
    /// Whether the record has more than `MAX_FILE_COLUMNS` fields. Set even if the record is incomplete.
    pub has_too_many_fields: bool,
}

impl CsvSyntax<'_> {
    /// Parses the record at the start of `text` into `record`. Returns whether it is complete (always, if `is_eof`).
    #[inline]
    pub fn parse_record(self, text: &[u8], is_eof: bool, record: &mut CsvRecord) -> bool {
        record.fields.clear();
        record.embedded_line_breaks = 0;
        record.is_malformed = false;
        record.has_too_many_fields = false;
        let mut start = 0;
        loop {
            let mut field = CsvField { byte_range: start..start, is_quoted: false, needs_decoding: false };
            let opening_index =
                start + text[start..].iter().take_while(|byte| **byte == b' ' && self.delimiter[0] != b' ').count();
            let mut end = start;
            if let Some(quote) = self.quote.filter(|quote| text.get(opening_index) == Some(quote)) {
                match self.find_closing_quote(text, opening_index + 1, quote, &mut field.needs_decoding) {
                    Some(closing_index) => {
                        field.byte_range = opening_index + 1..closing_index;
                        field.is_quoted = true;
                        end = closing_index + 1;
                    }
                    None if is_eof => record.is_malformed = true,
                    None => return false,
                }
                record.embedded_line_breaks += memchr::memchr_iter(b'\n', field.get_raw(text)).count() as u64;
            }
            let rest = &text[end..];
            let length = match (self.delimiter, self.escape) {
                (&[delimiter], None) => rest
                    .iter()
                    .position(|&byte| byte == delimiter || matches!(byte, b'\n' | b'\r'))
                    .unwrap_or(rest.len()),
                _ => self.measure_unquoted(rest, &mut field, record),
            };
            if field.is_quoted {
                record.is_malformed |= rest[..length].iter().any(|byte| *byte != b' ');
            } else {
                field.byte_range.end = end + length;
            }
            if record.fields.len() < MAX_FILE_COLUMNS {
                record.fields.push(field);
            } else {
                record.has_too_many_fields = true;
            }
            end += length;
            record.length = match text[end..] {
                [] | [b'\r'] if !is_eof => return false,
                [] => end,
                [b'\r', b'\n', ..] => end + 2,
                [b'\r' | b'\n', ..] => end + 1,
                _ => {
                    start = end + self.delimiter.len();
                    continue;
                }
            };
            return true;
        }
    }

    fn measure_unquoted(self, text: &[u8], field: &mut CsvField, record: &mut CsvRecord) -> usize {
        let escape = self.escape.filter(|_| self.quote.is_none());
        let mut length = 0;
        while let rest @ [byte, ..] = &text[length..]
            && !(matches!(byte, b'\n' | b'\r') || rest.starts_with(self.delimiter))
        {
            if let [_, escaped, ..] = rest
                && Some(*byte) == escape
            {
                record.embedded_line_breaks += u64::from(*escaped == b'\n');
                field.needs_decoding = true;
                length += 1;
            }
            length += 1;
        }
        length
    }

    #[inline]
    fn find_closing_quote(self, text: &[u8], mut index: usize, quote: u8, needs_decoding: &mut bool) -> Option<usize> {
        loop {
            index += match self.escape {
                None => memchr::memchr(quote, text.get(index..)?)?,
                Some(escape) => memchr::memchr2(quote, escape, text.get(index..)?)?,
            };
            if text[index] == quote && text.get(index + 1) != Some(&quote) {
                return Some(index);
            }
            *needs_decoding = true;
            index += 2;
        }
    }

    /// Returns the unescaped value of `field`. `text` is the input that its record was parsed from.
    #[inline]
    pub fn decode_field<'a>(self, text: &'a [u8], field: &CsvField) -> Cow<'a, [u8]> {
        if field.needs_decoding { self.unescape(field.get_raw(text)).into() } else { field.get_raw(text).into() }
    }

    /// Returns the unescaped and trimmed values of `record`, which was parsed from `text`.
    pub fn decode_cells(self, text: &[u8], record: &CsvRecord) -> Vec<String> {
        let values = record.fields.iter().map(|field| self.decode_field(text, field));
        values.map(|value| String::from_utf8_lossy(&value).trim().to_owned()).collect()
    }

    fn unescape(self, mut raw: &[u8]) -> Vec<u8> {
        let mut decoded = Vec::with_capacity(raw.len());
        while let Some(&byte) = raw.split_off_first() {
            let replacement = match (raw.first().copied(), self.quote) {
                (next, Some(quote)) if byte == quote => next,
                _ if Some(byte) != self.escape => None,
                // Spark leaves any other backslash as it is, and MySQL escapes only these.
                (Some(b'0'), _) => Some(0),
                (next, Some(quote)) => next.filter(|next| [quote, byte, b'\n'].contains(next)),
                (Some(b't'), None) => Some(b'\t'),
                (Some(b'n'), None) => Some(b'\n'),
                (Some(b'r'), None) => Some(b'\r'),
                (Some(b'b'), None) => Some(0x08),
                (Some(b'v'), None) => Some(0x0b),
                (Some(b'f'), None) => Some(0x0c),
                (Some(b'Z'), None) => Some(0x1a),
                (next, None) => next,
            };
            decoded.push(replacement.unwrap_or(byte));
            raw = &raw[usize::from(replacement.is_some())..];
        }
        decoded
    }
}

impl CsvField {
    /// Returns the field's bytes without the enclosing quotes, and still escaped.
    #[inline]
    pub fn get_raw<'a>(&self, text: &'a [u8]) -> &'a [u8] {
        &text[self.byte_range.clone()]
    }

    /// Whether the field is unquoted and contains only whitespace.
    #[inline]
    pub fn is_blank(&self, text: &[u8]) -> bool {
        !self.is_quoted && self.get_raw(text).trim_ascii().is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CSV: CsvSyntax = CsvSyntax { delimiter: b",", quote: Some(b'"'), escape: None };

    #[test]
    fn record_is_parsed_only_when_complete() {
        let text = b"a\"b, \"c,\"\"\r\nd\" ,,\"\"\r\nnext";
        let mut record = CsvRecord::default();
        assert!((0..text.len() - 4).all(|length| !CSV.parse_record(&text[..length], false, &mut record)));
        assert!(CSV.parse_record(text, false, &mut record) && !record.is_malformed);
        let fields = record.fields.iter().map(|field| (CSV.decode_field(text, field).into_owned(), field.is_quoted));
        assert!(
            fields.eq([("a\"b", false), ("c,\"\r\nd", true), ("", false), ("", true)]
                .map(|(value, is_quoted)| (value.into(), is_quoted)))
        );
        assert_eq!((record.length, record.embedded_line_breaks), (text.len() - 4, 1));
    }

    #[test]
    fn unbalanced_quote_affects_only_its_line() {
        for text in [&b"\"a\"b,c\nnext"[..], b"\"a,b,c\nnext"] {
            let mut record = CsvRecord::default();
            assert!(
                CSV.parse_record(text, true, &mut record) && record.is_malformed && record.length == text.len() - 4
            );
        }
    }
}
