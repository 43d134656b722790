//! Encodes Arrow text columns as `COPY` text.

use arrow_array::{Array, RecordBatch, StringViewArray};
use bytes::Bytes;

use super::scan;

/// With these escaped, no value can end its cell, its row or (as `\.`) the data.
const SPECIAL_BYTES: [u8; 4] = *b"\t\n\r\\";
const NULL: &[u8; 2] = b"\\N";

/// Writes the values unescaped, then escapes only if there are special bytes besides delimiters and NULL markers.
pub fn encode(batch: &RecordBatch) -> Bytes {
    let columns = super::get_columns(batch);
    let text = encode_unescaped(&columns, batch.num_rows());
    let structural_count: usize = columns.iter().map(|column| column.len() + column.null_count()).sum();
    let masks = scan::compute_masks(&text, SPECIAL_BYTES);
    let escape_count = masks.map(|(_, mask)| mask.count_ones() as usize).sum::<usize>() - structural_count;
    Bytes::from(if escape_count == 0 { text } else { escape(&text, &columns, batch.num_rows(), escape_count) })
}

fn encode_unescaped(columns: &[&StringViewArray], row_count: usize) -> Vec<u8> {
    let get_column_size = |column: &&StringViewArray| {
        column.lengths().map(|n| n as usize).sum::<usize>() + row_count + NULL.len() * column.null_count()
    };
    // The extra bytes let a short value be written with one 16-byte store.
    let mut text = vec![0; columns.iter().map(get_column_size).sum::<usize>() + 16];
    let parts: Vec<_> = columns.iter().map(|column| (&column.views()[..], column.nulls(), *column)).collect();
    let mut offset = 0;
    for row in 0..row_count {
        for (views, nulls, column) in &parts {
            let view = views[row];
            let mut length = view as u32 as usize;
            if nulls.is_some_and(|nulls| nulls.is_null(row)) {
                length = NULL.len();
                text[offset..offset + length].copy_from_slice(NULL);
            } else if length <= 12 {
                text[offset..offset + 16].copy_from_slice(&(view >> 32).to_le_bytes());
            } else {
                text[offset..offset + length].copy_from_slice(column.value(row).as_bytes());
            }
            text[offset + length] = b'\t';
            offset += length + 1;
        }
        text[offset - 1] = b'\n';
    }
    text.truncate(offset);
    text
}

fn escape(text: &[u8], columns: &[&StringViewArray], row_count: usize, escape_count: usize) -> Vec<u8> {
    let mut escaped = Vec::with_capacity(text.len() + escape_count + 32);
    let mut special_offsets = scan::compute_masks(text, SPECIAL_BYTES).flat_map(scan::iter_offsets);
    let mut copied_length = 0;
    let mut cell_start = 0;
    for row in 0..row_count {
        for column in columns {
            let is_null = column.is_null(row);
            let delimiter = cell_start + if is_null { NULL.len() } else { column.views()[row] as u32 as usize };
            for offset in special_offsets.by_ref().take_while(|offset| *offset < delimiter).filter(|_| !is_null) {
                scan::append_prefix(&mut escaped, &text[copied_length..], offset - copied_length);
                escaped.extend_from_slice(match text[offset] {
                    b'\t' => b"\\t",
                    b'\n' => b"\\n",
                    b'\r' => b"\\r",
                    _ => b"\\\\",
                });
                copied_length = offset + 1;
            }
            cell_start = delimiter + 1;
        }
    }
    escaped.extend_from_slice(&text[copied_length..]);
    escaped
}
