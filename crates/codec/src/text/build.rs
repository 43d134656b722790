//! Builds Arrow string views from values that are appended in row order.

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use tailrace_model::{Code, Error, Result, limits};

use super::views::{self, BATCH_BYTES, PADDING, Validity};

const NULL_CELL: (u32, u32) = (0, u32::MAX);

pub struct TextBatchBuilder {
    schema: SchemaRef,
    /// Each value is followed by an ASCII byte, so that validating the buffer once proves that each value is UTF-8.
    text: Vec<u8>,
    /// Each value's start and length.
    cells: Vec<(u32, u32)>,
    /// The number of cells that belong to complete rows.
    complete_cell_count: usize,
}

impl TextBatchBuilder {
    pub fn new(schema: SchemaRef) -> Self {
        Self { schema, text: Vec::new(), cells: Vec::new(), complete_cell_count: 0 }
    }

    /// Adds the value that `write` appends.
    #[inline(always)]
    pub fn write(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.text.len();
        write(&mut self.text);
        self.cells.push((start as u32, (self.text.len() - start) as u32));
        self.text.push(b'\t');
    }

    #[inline(always)]
    pub fn push(&mut self, value: Option<&[u8]>) {
        match value {
            Some(value) => self.write(|text| text.extend_from_slice(value)),
            None => self.cells.push(NULL_CELL),
        }
    }

    #[inline]
    pub fn end_row(&mut self) {
        self.complete_cell_count = self.cells.len();
    }

    /// Whether there are enough rows for a batch.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.text.len() + self.complete_cell_count >= BATCH_BYTES
    }

    /// Discards the values of the current, incomplete row.
    pub fn discard_row(&mut self) {
        self.cells.truncate(self.complete_cell_count);
    }

    /// Returns the complete rows as a batch, which may be empty.
    pub fn finish(&mut self) -> Result<RecordBatch> {
        let capacity = self.text.len().min(2 * BATCH_BYTES) * 9 / 8;
        let mut text = std::mem::replace(&mut self.text, Vec::with_capacity(capacity));
        let column_count = self.schema.fields().len();
        if text.len() > limits::MAX_ROW_BYTES + BATCH_BYTES {
            let row_start = self.cells.iter().rev().nth(column_count - 1).map_or(0, |(start, _)| *start as usize);
            return Err(views::row_too_large_error(&text[row_start..]));
        }
        simdutf8::basic::from_utf8(&text)
            .map_err(|_| Error::permanent("the source sent text that is not UTF-8").with_code(Code::InvalidEncoding))?;
        text.extend(PADDING);
        let row_count = self.complete_cell_count / column_count;
        let mut cell_views = Vec::with_capacity(self.complete_cell_count);
        let mut validity = Validity::new(row_count, column_count);
        for column in 0..column_count {
            let rows = self.cells[..self.complete_cell_count].chunks_exact(column_count);
            cell_views.extend(rows.enumerate().map(|(row, cells)| match cells[column] {
                NULL_CELL => {
                    validity.mark_null(row, column);
                    0
                }
                (start, length) => views::make_view(&text, 0, start as usize, length as usize),
            }));
        }
        self.cells.clear();
        self.complete_cell_count = 0;
        views::build_batch(&self.schema, cell_views, validity, [text, Vec::new()])
    }
}
