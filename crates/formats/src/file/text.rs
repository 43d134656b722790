//! A text file's bytes as UTF-8: decompressed, decoded, and without a byte order mark.

use std::io;
use std::ops::Range;
use std::pin::Pin;

use async_compression::tokio::bufread::{GzipDecoder, ZstdDecoder};
use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use tailrace_model::{Compression, Error, FileName, Result, limits};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::StreamReader;

use super::{FileInfo, InferredSchema, ReadContext, read_chunks};

/// Bytes per read. The first chunk is the sample from which the file's layout is detected.
const READ_CHUNK_BYTES: usize = 1 << 20;

pub struct TextReader {
    source: Pin<Box<dyn AsyncRead + Send>>,
    decoder: Option<Decoder>,
    is_compressed: bool,
    /// The bytes read so far. Those before `cursor` have been consumed.
    pub buffer: Vec<u8>,
    pub cursor: usize,
    /// The file offset of `buffer[0]`, if the file is uncompressed UTF-8.
    buffer_offset: u64,
    /// Whether `buffer` extends to the end of the file.
    pub is_eof: bool,
    /// The line number at `cursor`, or `None` if reading started in the middle of the file.
    pub line_number: Option<u64>,
    /// A row that follows a line feed at or after this offset belongs to the next range.
    range_end: u64,
    /// The offset where the footer starts. The text is truncated there.
    footer_offset: u64,
    /// The rows before this offset were loaded by an earlier run.
    loaded_length: u64,
}

#[derive(Serialize, Deserialize)]
pub struct TextCursor {
    position: u64,
    line: Option<u64>,
    limit: u64,
}

pub fn build_not_utf8_error() -> Error {
    Error::permanent("it is not UTF-8; set `encoding`, for example to windows-1251 or windows-1252")
}

/// Whether `text` contains only whitespace and common delimiters.
pub fn is_blank_text(text: &[u8]) -> bool {
    text.iter().all(|byte| byte.is_ascii_whitespace() || b",;|".contains(byte))
}

fn open_byte_stream(ReadContext { store, file, .. }: ReadContext, start: u64) -> Pin<Box<dyn AsyncRead + Send>> {
    let raw_reader = StreamReader::new(read_chunks(store, file, start).map_err(io::Error::other));
    match FileName::parse(&file.path).compression {
        Compression::Gzip => {
            let mut decoder = GzipDecoder::new(raw_reader);
            decoder.multiple_members(true);
            Box::pin(decoder)
        }
        Compression::Zstd => {
            let mut decoder = ZstdDecoder::new(raw_reader);
            decoder.multiple_members(true);
            Box::pin(decoder)
        }
        Compression::None | Compression::Snappy => Box::pin(raw_reader),
    }
}

impl TextReader {
    /// Opens the file, reads the first chunk and detects its encoding.
    pub async fn open(context: ReadContext<'_>) -> Result<Self> {
        let resolve_encoding = |label: &String| {
            let message = format!("`encoding`: \"{label}\" is unknown; write one such as windows-1251");
            Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| Error::usage(message))
        };
        let default_encoding = context.read_plan.config.encoding.as_ref().map_or(Ok(UTF_8), resolve_encoding)?;
        let mut reader = Self {
            source: open_byte_stream(context, 0),
            decoder: None,
            is_compressed: !super::is_splittable(context.file),
            buffer: Vec::new(),
            cursor: 0,
            buffer_offset: 0,
            is_eof: false,
            line_number: Some(1),
            range_end: u64::MAX,
            footer_offset: u64::MAX,
            loaded_length: 0,
        };
        reader.fill_buffer().await?;
        let magic_numbers = [
            (&b"\x1f\x8b"[..], "gzip; end its name in .gz"),
            (b"\x28\xb5\x2f\xfd", "zstd; end its name in .zst"),
            (b"PK\x03\x04", "a ZIP archive or a workbook; unpack it, or save it as CSV"),
            (b"PAR1\x15", "Parquet; end its name in .parquet"),
        ];
        if let Some((_, description)) = magic_numbers.iter().find(|(magic, _)| reader.buffer.starts_with(magic)) {
            return Err(Error::permanent(format!("it is {description}")));
        }
        let (encoding, bom_length) = Encoding::for_bom(&reader.buffer).unwrap_or((default_encoding, 0));
        if encoding == UTF_8 {
            let prefix = &reader.buffer[..reader.buffer.len().min(64)];
            if prefix.iter().filter(|byte| **byte == 0).count() * 8 > prefix.len() {
                return Err(Error::permanent("it seems to be UTF-16; set `encoding` to utf-16le or utf-16be"));
            }
            reader.cursor = bom_length;
        } else {
            reader.decoder = Some(encoding.new_decoder_without_bom_handling());
            let raw = std::mem::take(&mut reader.buffer);
            reader.decode_chunk(&raw[bom_length..])?;
        }
        match simdutf8::compat::from_utf8(&reader.buffer) {
            Err(error) if error.error_len().is_some() => Err(build_not_utf8_error()),
            _ => Ok(reader),
        }
    }

    /// Discards consumed bytes, and reads at least as many bytes as remain, so that a long row is not rescanned often.
    pub async fn fill_buffer(&mut self) -> Result<()> {
        self.buffer.drain(..self.cursor);
        self.buffer_offset += std::mem::take(&mut self.cursor) as u64;
        if self.buffer.len() > limits::MAX_ROW_BYTES {
            let limit_mib = limits::MAX_ROW_BYTES >> 20;
            return Err(Error::permanent(format!(
                "the row at {} is larger than the limit of {limit_mib} MiB, or a quote in it is never closed",
                self.format_location()
            )));
        }
        let buffered_length = self.buffer.len();
        let read_length = buffered_length.max(READ_CHUNK_BYTES);
        self.buffer.reserve(read_length);
        let result = (&mut self.source).take(read_length as u64).read_to_end(&mut self.buffer).await;
        let to_decode_error = |error| Error::permanent(format!("it cannot be decompressed: {error}"));
        self.is_eof = result.map_err(|error| error.downcast::<Error>().unwrap_or_else(to_decode_error))? < read_length;
        if self.decoder.is_some() {
            let raw = self.buffer.split_off(buffered_length);
            self.decode_chunk(&raw)?;
        }
        self.truncate_at_footer();
        Ok(())
    }

    /// Discards the buffer and continues reading at the file offset `start`.
    fn reopen_at(&mut self, context: ReadContext, start: u64) {
        self.source = open_byte_stream(context, start);
        self.buffer.clear();
        self.buffer_offset = start;
        self.cursor = 0;
    }

    pub fn get_cursor(&self) -> TextCursor {
        TextCursor { position: self.position(), line: self.line_number, limit: self.footer_offset }
    }

    /// Moves forward to where another reader of the same file was.
    pub async fn seek(&mut self, cursor: &TextCursor) -> Result<()> {
        while self.buffer_offset + (self.buffer.len() as u64) < cursor.position && !self.is_eof {
            self.cursor = self.buffer.len();
            self.fill_buffer().await?;
        }
        self.cursor = ((cursor.position - self.buffer_offset) as usize).min(self.buffer.len());
        self.line_number = cursor.line;
        self.footer_offset = cursor.limit;
        self.truncate_at_footer();
        Ok(())
    }

    fn truncate_at_footer(&mut self) {
        let length = self.footer_offset.saturating_sub(self.buffer_offset);
        if length <= self.buffer.len() as u64 {
            self.buffer.truncate((length as usize).max(self.cursor));
            self.is_eof = true;
        }
    }

    /// Excludes the last `line_count` non-blank lines. Must be called before the reader advances.
    pub async fn skip_footer(&mut self, context: ReadContext<'_>, mut line_count: usize) -> Result<()> {
        if line_count == 0 {
            return Ok(());
        }
        let mut tail = Self::open(context).await?;
        let tail_start = context.file.size.saturating_sub(READ_CHUNK_BYTES as u64);
        if tail.is_raw_utf8() && tail_start > tail.position() {
            tail.reopen_at(context, tail_start);
            tail.is_eof = false;
        }
        while !tail.is_eof {
            tail.cursor = tail.buffer.len().saturating_sub(READ_CHUNK_BYTES).max(tail.cursor);
            tail.fill_buffer().await?;
        }
        let mut start = tail.unread_bytes().len() + 1;
        for line in tail.unread_bytes().rsplit(|byte| matches!(byte, b'\n' | b'\r')) {
            start -= line.len() + 1;
            line_count -= usize::from(!is_blank_text(line));
            if line_count == 0 {
                break;
            }
        }
        if start == 0 && tail.buffer_offset > 0 {
            return Err(Error::permanent("`skip_footer`: the footer is larger than the limit of 1 MiB"));
        }
        self.footer_offset = tail.position() + start as u64;
        self.truncate_at_footer();
        Ok(())
    }

    /// Makes [`Self::is_row_loaded`] true for the rows in the file's first `stored_bytes`.
    pub async fn set_loaded_prefix(&mut self, context: ReadContext<'_>, stored_bytes: u64) -> Result<()> {
        self.loaded_length = stored_bytes;
        if stored_bytes > 0 && !self.is_raw_utf8() {
            let file = &FileInfo { size: stored_bytes, ..context.file.clone() };
            let mut prefix = Self::open(ReadContext { file, ..context }).await?;
            while !prefix.is_eof {
                prefix.cursor = prefix.buffer.len();
                prefix.fill_buffer().await?;
            }
            self.loaded_length = prefix.buffer_offset + prefix.buffer.len() as u64;
        }
        Ok(())
    }

    /// Whether an earlier run has loaded the next row, which has `length` bytes.
    #[inline]
    pub fn is_row_loaded(&self, length: usize) -> Result<bool> {
        if self.position() >= self.loaded_length {
            return Ok(false);
        }
        if self.position() + self.unread_bytes()[..length].trim_ascii_end().len() as u64 <= self.loaded_length {
            return Ok(true);
        }
        Err(Error::permanent(format!(
            "its last loaded line, at {}, has grown since, so the table has a part of that row; delete it there, and run with --backfill",
            self.format_location()
        )))
    }

    fn decode_chunk(&mut self, raw: &[u8]) -> Result<()> {
        let decoder = self.decoder.as_mut().expect("the file is not UTF-8");
        let buffered_length = self.buffer.len();
        let max_length = decoder.max_utf8_buffer_length_without_replacement(raw.len());
        self.buffer.resize(buffered_length + max_length.expect("the decoded chunk length fits in usize"), 0);
        let (result, _, written) =
            decoder.decode_to_utf8_without_replacement(raw, &mut self.buffer[buffered_length..], self.is_eof);
        self.buffer.truncate(buffered_length + written);
        match result {
            DecoderResult::InputEmpty => Ok(()),
            _ => Err(Error::permanent(format!("it is not {}; check `encoding`", decoder.encoding().name()))),
        }
    }

    pub fn unread_bytes(&self) -> &[u8] {
        &self.buffer[self.cursor..]
    }

    /// Whether the file is uncompressed UTF-8, so that text offsets equal file offsets.
    pub fn is_raw_utf8(&self) -> bool {
        self.decoder.is_none() && !self.is_compressed
    }

    fn position(&self) -> u64 {
        self.buffer_offset + self.cursor as u64
    }

    /// Formats the next row's line number or byte offset for an error message.
    pub fn format_location(&self) -> String {
        self.line_number.map_or_else(|| format!("byte {}", self.position()), |line| format!("line {line}"))
    }

    /// Consumes `byte_count` bytes, which contain `line_count` line breaks.
    #[inline]
    pub fn advance(&mut self, byte_count: usize, line_count: u64) {
        self.cursor += byte_count;
        self.line_number = self.line_number.map(|line| line + line_count);
    }

    /// Restricts reading to the lines that start within `range`. If the file cannot be split, the range that starts at
    /// 0 reads all of it. Returns whether there is anything to read.
    pub async fn seek_range(&mut self, context: ReadContext<'_>, range: &Range<u64>, can_split: bool) -> Result<bool> {
        if !(can_split && self.is_raw_utf8()) {
            return Ok(range.start == 0);
        }
        // The first data row belongs to the range in which it starts, regardless of where the header ends.
        if range.start > self.position() {
            self.reopen_at(context, range.start - 1);
            self.line_number = None;
            loop {
                self.fill_buffer().await?;
                let line_feed = memchr::memchr(b'\n', &self.buffer);
                self.cursor = line_feed.map_or(self.buffer.len(), |index| index + 1);
                if line_feed.is_some() || self.is_eof {
                    break;
                }
            }
        }
        self.range_end = range.end;
        Ok(self.position() < self.range_end)
    }

    /// Whether the row just consumed was the last of the range. The next range starts after a line feed.
    #[inline]
    pub fn is_past_range(&self) -> bool {
        self.position() >= self.range_end && self.buffer[self.cursor - 1] == b'\n'
    }

    /// Adds `row_count` and the consumed size to `schema`. Assumes a 4:1 ratio for a partly read compressed file.
    pub fn record_sample_size(&self, schema: &mut InferredSchema, file: &FileInfo, row_count: u64) {
        let is_fully_read = self.is_eof && self.unread_bytes().is_empty();
        schema.row_count += row_count;
        schema.text_bytes += self.position();
        schema.stored_bytes +=
            if is_fully_read { file.size } else { self.position() / if self.is_compressed { 4 } else { 1 } };
    }
}
