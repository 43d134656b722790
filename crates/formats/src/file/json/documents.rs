//! Splits a JSON file into documents.

use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use tailrace_model::{Error, Result};

use crate::file::ReadContext;
use crate::file::text::TextReader;

#[derive(Clone, Copy, PartialEq)]
pub enum JsonFraming {
    /// Each line is one document, so that the file can be split.
    Lines,
    Sequence,
    /// The flag is true once the closing `]` has been read.
    Array(bool),
}

pub struct DocumentReader {
    pub reader: TextReader,
    pub framing: JsonFraming,
}

impl DocumentReader {
    pub async fn open(context: ReadContext<'_>) -> Result<Self> {
        let mut documents = Self { reader: TextReader::open(context).await?, framing: JsonFraming::Sequence };
        let unread = documents.reader.unread_bytes().trim_ascii_start();
        let mut lines = unread.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
        let is_document = |line: &[u8]| serde_json::from_slice::<&RawValue>(line).is_ok();
        // The file is treated as JSON Lines even if its first line is invalid, provided that the second is an object.
        let is_line_delimited = lines.next().is_some_and(|first| {
            is_document(first) || lines.next().is_some_and(|second| second.starts_with(b"{") && is_document(second))
        });
        if unread.starts_with(b"[") {
            documents.framing = JsonFraming::Array(false);
            documents.advance(documents.reader.unread_bytes().len() - unread.len() + 1);
        } else if is_line_delimited {
            documents.framing = JsonFraming::Lines;
        }
        Ok(documents)
    }

    pub fn advance(&mut self, length: usize) {
        self.reader.advance(length, memchr::memchr_iter(b'\n', &self.reader.unread_bytes()[..length]).count() as u64);
    }

    /// Returns the byte length of the next document or line, or `None` if it is not completely buffered.
    pub fn peek_document_length(&mut self) -> Result<Option<usize>> {
        let is_eof = self.reader.is_eof;
        let unread = self.reader.unread_bytes();
        if self.framing == JsonFraming::Lines {
            let line_length = memchr::memchr(b'\n', unread).map(|end| end + 1);
            return Ok(line_length.or((is_eof && !unread.is_empty()).then_some(unread.len())));
        }
        let is_in_array = self.framing == JsonFraming::Array(false);
        let is_separator = |byte: &&u8| byte.is_ascii_whitespace() || (is_in_array && **byte == b',');
        self.advance(unread.iter().take_while(is_separator).count());
        let unread = self.reader.unread_bytes();
        let build_syntax_error = |reason: &dyn std::fmt::Display| {
            Error::permanent(format!("it is not JSON from {} on: {reason}", self.reader.format_location()))
        };
        let mut parser = serde_json::Deserializer::from_slice(unread).into_iter::<IgnoredAny>();
        match (self.framing, unread.first()) {
            (JsonFraming::Array(false), Some(b']')) => {
                self.framing = JsonFraming::Array(true);
                self.advance(1);
                self.peek_document_length()
            }
            (JsonFraming::Array(false), None) if is_eof => Err(build_syntax_error(&"its array is never closed")),
            (_, None) => Ok(None),
            (JsonFraming::Array(true), _) => Err(build_syntax_error(&"something follows its array")),
            _ => match parser.next() {
                Some(Err(error)) if is_eof || !error.is_eof() => Err(build_syntax_error(&error)),
                Some(Ok(_)) if is_eof || parser.byte_offset() < unread.len() => Ok(Some(parser.byte_offset())),
                _ => Ok(None),
            },
        }
    }
}
