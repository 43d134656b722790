//! Arrow string views that point into a batch's text instead of copying it.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, StringViewArray};
use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer, ScalarBuffer};
use arrow_schema::SchemaRef;
use tailrace_model::{Error, Result, limits};

/// Small enough that a batch and its views stay in the processor's cache until they are written.
pub const BATCH_BYTES: usize = 192 << 10;
/// Lets a view be made with one 16-byte load, even at the end of the text.
pub const PADDING: [u8; 16] = [0; 16];
const INLINE_BYTES: usize = 12;

pub fn row_too_large_error(row: &[u8]) -> Error {
    let start = String::from_utf8_lossy(&row[..row.len().min(60)]).replace('\t', ", ");
    Error::permanent(format!(
        "the row that starts \"{start}\" is larger than the limit of {} MiB; leave out its large column with `select`, or the row with `where`",
        limits::MAX_ROW_BYTES >> 20
    ))
}

/// Returns the Arrow view of `length` bytes at `start` of `buffer`, which has `buffer_index` and ends in [`PADDING`].
#[inline(always)]
pub fn make_view(buffer: &[u8], buffer_index: u32, start: usize, length: usize) -> u128 {
    const INLINE_MASKS: [u128; INLINE_BYTES + 1] = {
        let mut masks = [0; INLINE_BYTES + 1];
        let mut length = 0;
        while length <= INLINE_BYTES {
            masks[length] = (1 << (8 * length)) - 1;
            length += 1;
        }
        masks
    };
    let prefix = u128::from_le_bytes(*buffer[start..].first_chunk().expect("the buffer is padded"));
    let rest = match INLINE_MASKS.get(length) {
        Some(mask) => prefix & mask,
        None => prefix & INLINE_MASKS[4] | u128::from(buffer_index) << 32 | (start as u128) << 64,
    };
    rest << 32 | length as u128
}

/// A column-major bitmap with one bit per value of a batch, which is set unless the value is NULL.
pub struct Validity {
    bits: Vec<u8>,
    column_bytes: usize,
}

impl Validity {
    pub fn new(row_count: usize, column_count: usize) -> Self {
        let column_bytes = row_count.div_ceil(8);
        Self { bits: vec![u8::MAX; column_bytes * column_count], column_bytes }
    }

    #[inline(always)]
    pub fn mark_null(&mut self, row: usize, column: usize) {
        self.bits[column * self.column_bytes + row / 8] &= !(1 << (row % 8));
    }
}

/// `views` is column-major. Each view was made by [`make_view`], from a range of its buffer that is valid UTF-8. The
/// first buffer ends in [`PADDING`].
pub fn build_batch(schema: &SchemaRef, views: Vec<u128>, bitmap: Validity, data: [Vec<u8>; 2]) -> Result<RecordBatch> {
    let column_count = schema.fields().len();
    let row_count = views.len() / column_count;
    let bits = Buffer::from_vec(bitmap.bits);
    let views = ScalarBuffer::from(views);
    let [mut text, unescaped] = data;
    text.truncate(text.len() - PADDING.len());
    let buffers: Arc<[Buffer]> = [text, unescaped].map(Buffer::from_vec).into();
    let columns = (0..column_count).map(|column| {
        let nulls = NullBuffer::new(BooleanBuffer::new(bits.slice(column * bitmap.column_bytes), 0, row_count));
        let nulls = (nulls.null_count() > 0).then_some(nulls);
        let views = views.slice(column * row_count, row_count);
        // SAFETY: both callers validate their whole text as UTF-8, and only split it at ASCII bytes or replace ASCII
        // escapes with ASCII, so each range is valid UTF-8. Validating again would double the cost.
        #[allow(unsafe_code)]
        let array = unsafe { StringViewArray::new_unchecked(views, buffers.clone(), nulls) };
        Arc::new(array) as ArrayRef
    });
    RecordBatch::try_new(schema.clone(), columns.collect()).map_err(|error| Error::permanent(error.to_string()))
}

/// Returns false only if no value contains a NUL. Scanning whole buffers is much faster than checking each value.
pub fn may_contain_nul(values: &StringViewArray) -> bool {
    const ONES: u128 = u128::MAX / 0xff;
    let has_inline_nul = |view: &u128| {
        let length = *view as u32 as usize;
        let bytes = if length <= INLINE_BYTES { view >> 32 | u128::MAX << (8 * length) } else { u128::MAX };
        bytes.wrapping_sub(ONES) & !bytes & ONES << 7 != 0
    };
    values.views().iter().any(has_inline_nul)
        || values.data_buffers().iter().any(|text| memchr::memchr(0, text).is_some())
}
