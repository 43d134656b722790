//! From a stream's messages to rows. A [`MessageFormat`] extracts values, the envelope finds the row and its operation
//! among them, and the [`MessageDecoder`] converts them to the table's columns.

mod decoder;
mod envelope;
mod layout;
mod router;
mod sample;

use std::borrow::Cow;

use tailrace_codec::json::{self, JsonSelector, SelectedValues};
use tailrace_codec::text::format_bytea;
use tailrace_connector_api::{Message, Reject};
use tailrace_model::PathSegment;

pub use decoder::{DecodeError, MessageDecoder};
pub use layout::build_source_plan;
pub use router::Router;
pub use sample::TopicSample;

/// Extracts the values at some paths from a message. To add a format, implement this and extend [`create_format`].
pub trait MessageFormat: Send + Sync {
    /// Returns the slot of [`SelectedValues`] that will hold the value at `path`.
    fn add_path(&mut self, path: &[PathSegment]) -> usize;

    /// Like [`Self::add_path`], for an object that may be embedded as a string. Its slot only shows that it is present.
    fn add_payload(&mut self, path: &[PathSegment]) -> usize;

    fn extract<'a>(&self, message: &'a [u8]) -> Result<SelectedValues<'a>, String>;

    /// A top-level field's value, if it can be found without parsing the whole message.
    fn peek<'a>(&self, _message: &'a [u8], _field: &str) -> Option<&'a str> {
        None
    }
}

impl MessageFormat for JsonSelector {
    fn add_path(&mut self, path: &[PathSegment]) -> usize {
        self.add_path(path)
    }

    fn add_payload(&mut self, path: &[PathSegment]) -> usize {
        self.add_payload(path)
    }

    fn extract<'a>(&self, message: &'a [u8]) -> Result<SelectedValues<'a>, String> {
        self.select(json::decode_document(message)?)
    }

    fn peek<'a>(&self, message: &'a [u8], field: &str) -> Option<&'a str> {
        JsonSelector::peek_field(json::decode_document(message).ok()?, field)
    }
}

fn create_format() -> Box<dyn MessageFormat> {
    Box::new(JsonSelector::default())
}

/// The reject keeps the whole message, so that `--offsets rejects` can load it again.
pub fn build_reject(message: Message<'_>, topic: &str, column: Option<String>, reason: &str) -> Reject {
    let time = message.timestamp.and_then(|milliseconds| json::format_timestamp(milliseconds.checked_mul(1000)?));
    let row = serde_json::json!({
        "topic": topic,
        "partition": message.partition,
        "offset": message.offset,
        "timestamp": time.map(|time| time.replace(' ', "T") + "Z"),
        "key": message.key.map(encode_as_text),
        "aggregate": message.aggregate.map(encode_as_text),
        "value": message.value.map(encode_as_text),
    });
    let position = Some((message.partition, message.offset));
    Reject { row: row.to_string(), label: message.format_label(), column, reason: reason.replace('\0', "?"), position }
}

/// Bytes as a text that any database can store, and that [`tailrace_codec::value::parse_bytea`] reads back.
#[inline]
pub fn encode_as_text(bytes: &[u8]) -> Cow<'_, str> {
    match simdutf8::basic::from_utf8(bytes) {
        Ok(text) if !text.starts_with("\\x") && memchr::memchr(0, bytes).is_none() => text.into(),
        _ => format_bytea(bytes).into(),
    }
}
