//! Decodes `COPY` text into Arrow string views, which reference the text instead of copying it.

use std::ops::Range;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use tailrace_connector_api::{RowBatchStream, produce_batches};
use tailrace_model::{Error, Result, limits};

use super::scan;
use super::views::{self, BATCH_BYTES, PADDING, Validity, make_view, row_too_large_error};

pub struct CopyTextDecoder {
    schema: SchemaRef,
    text: Vec<u8>,
}

impl CopyTextDecoder {
    pub fn new(schema: SchemaRef) -> Self {
        Self { schema, text: Vec::new() }
    }

    /// Appends `bytes`, and returns a batch once there are enough complete rows for one.
    #[inline]
    pub fn push(&mut self, bytes: &[u8]) -> Result<Option<RecordBatch>> {
        if self.text.len() + bytes.len() > limits::MAX_ROW_BYTES + BATCH_BYTES {
            return Err(row_too_large_error(bytes));
        }
        self.text.extend_from_slice(bytes);
        if self.text.len() >= BATCH_BYTES && bytes.ends_with(b"\n") { self.finish() } else { Ok(None) }
    }

    /// The rows of a stream of `COPY` text.
    pub fn decode_stream(mut self, chunks: impl Stream<Item = Result<Bytes>> + Send + 'static) -> RowBatchStream {
        produce_batches(async move |mut sender| {
            let mut chunks = std::pin::pin!(chunks);
            while let Some(chunk) = chunks.try_next().await? {
                // A batch must end at a row boundary, but a chunk may end inside a row.
                let find_rows_end = || memchr::memrchr(b'\n', &chunk).map_or(0, |end| end + 1);
                let (rows, rest) = chunk.split_at(if chunk.ends_with(b"\n") { chunk.len() } else { find_rows_end() });
                if let Some(batch) = self.push(rows)? {
                    sender.send(batch).await;
                }
                self.text.extend_from_slice(rest);
            }
            if let Some(batch) = self.finish()? {
                sender.send(batch).await;
            }
            Ok(())
        })
    }

    /// Returns the remaining buffered rows.
    pub fn finish(&mut self) -> Result<Option<RecordBatch>> {
        if self.text.is_empty() {
            return Ok(None);
        }
        let text = std::mem::replace(&mut self.text, Vec::with_capacity(BATCH_BYTES + BATCH_BYTES / 8));
        decode_batch(&self.schema, text).map(Some)
    }
}

fn malformed_data_error(reason: &str) -> Error {
    Error::permanent(format!("the source sent malformed COPY data: {reason}"))
}

/// Decodes `text`, which is one or more complete rows.
pub fn decode_batch(schema: &SchemaRef, mut text: Vec<u8>) -> Result<RecordBatch> {
    simdutf8::basic::from_utf8(&text).map_err(|_| malformed_data_error("it is not UTF-8"))?;
    let length = text.len();
    let column_count = schema.fields().len();
    let row_count = memchr::memchr_iter(b'\n', &text).count();
    if !text.ends_with(b"\n") || column_count == 0 || row_count * column_count > length {
        return Err(malformed_data_error("a row is incomplete"));
    }
    text.extend(PADDING);

    // Column-major, in one allocation.
    let mut views = vec![0_u128; row_count * column_count];
    let mut validity = Validity::new(row_count, column_count);
    let mut unescaped = Vec::new();
    let mut row = 0;
    let mut column = 0;
    let mut start = 0;
    let mut has_escape = false;
    for block in scan::compute_masks(&text[..length], *b"\t\n\\") {
        for end in scan::iter_offsets(block) {
            let ends_row = match text[end] {
                b'\\' => {
                    has_escape = true;
                    continue;
                }
                delimiter => delimiter == b'\n',
            };
            if ends_row != (column + 1 == column_count) {
                return Err(malformed_data_error("a row has the wrong number of columns"));
            }
            if !has_escape {
                views[column * row_count + row] = make_view(&text, 0, start, end - start);
            } else if text[start..end] == *b"\\N" {
                validity.mark_null(row, column);
            } else {
                views[column * row_count + row] = unescape(&text, start..end, &mut unescaped)?;
            }
            start = end + 1;
            has_escape = false;
            (row, column) = if ends_row { (row + 1, 0) } else { (row, column + 1) };
        }
    }

    views::build_batch(schema, views, validity, [text, unescaped])
}

/// `text` ends in [`PADDING`].
fn unescape(text: &[u8], mut cell: Range<usize>, buffer: &mut Vec<u8>) -> Result<u128> {
    let start = buffer.len();
    while !cell.is_empty() {
        let lookahead = text[cell.start..].first_chunk().expect("the text is padded");
        let literal_length = scan::find_byte(lookahead, b'\\').min(cell.len());
        scan::append_prefix(buffer, &text[cell.start..], literal_length);
        cell.start += literal_length;
        if literal_length == lookahead.len() || cell.is_empty() {
            continue;
        }
        buffer.push(match text[cell.nth(1).ok_or_else(|| malformed_data_error("a value ends in a backslash"))?] {
            b'0' => 0,
            b'b' => 0x08,
            b't' => b'\t',
            b'n' => b'\n',
            b'v' => 0x0b,
            b'f' => 0x0c,
            b'r' => b'\r',
            other => other,
        });
    }
    let end = buffer.len();
    buffer.extend(PADDING);
    let view = make_view(buffer, 1, start, end - start);
    buffer.truncate(end);
    Ok(view)
}
