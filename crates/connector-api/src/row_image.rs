//! One row of a log, as canonical text in a single buffer.

const NULL_LENGTH: u32 = u32::MAX;
const UNCHANGED_LENGTH: u32 = u32::MAX - 1;
const ZERO_DATE_LENGTH: u32 = u32::MAX - 2;
const LENGTH_BYTES: usize = size_of::<u32>();

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cell<'a> {
    Null,
    /// The log omits the value, which is that of the row's previous version.
    Unchanged,
    /// MySQL's zero date, which loads as NULL, but is a value to `where`.
    ZeroDate,
    Text(&'a [u8]),
}

impl<'a> Cell<'a> {
    pub fn get_text(self) -> Option<&'a [u8]> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// Returns the value as the source has it.
    pub fn get_source_text(self) -> Option<&'a [u8]> {
        if self == Self::ZeroDate { Some(b"0000-00-00") } else { self.get_text() }
    }
}

/// Each cell is a length, followed by that many bytes.
#[derive(Clone, Default)]
pub struct RowImage {
    bytes: Vec<u8>,
    has_unchanged_cells: bool,
}

impl RowImage {
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.has_unchanged_cells = false;
    }

    #[inline]
    pub fn push(&mut self, cell: Cell<'_>) {
        let length = match cell {
            Cell::Null => NULL_LENGTH,
            Cell::Unchanged => UNCHANGED_LENGTH,
            Cell::ZeroDate => ZERO_DATE_LENGTH,
            Cell::Text(text) => text.len() as u32,
        };
        self.has_unchanged_cells |= length == UNCHANGED_LENGTH;
        self.bytes.extend_from_slice(&length.to_le_bytes());
        self.bytes.extend_from_slice(cell.get_text().unwrap_or_default());
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn has_unchanged_cells(&self) -> bool {
        self.has_unchanged_cells
    }
}

/// Iterates over the cells in the bytes of a [`RowImage`].
#[derive(Clone)]
pub struct Cells<'a>(pub &'a [u8]);

impl<'a> Cells<'a> {
    /// Returns the bytes of the first `count` cells.
    #[inline]
    pub fn get_prefix(mut self, count: usize) -> &'a [u8] {
        let bytes = self.0;
        self.by_ref().take(count).for_each(drop);
        &bytes[..bytes.len() - self.0.len()]
    }
}

impl<'a> Iterator for Cells<'a> {
    type Item = Cell<'a>;

    #[inline]
    fn next(&mut self) -> Option<Cell<'a>> {
        let (length, rest) = self.0.split_first_chunk::<LENGTH_BYTES>()?;
        self.0 = rest;
        Some(match u32::from_le_bytes(*length) {
            NULL_LENGTH => Cell::Null,
            UNCHANGED_LENGTH => Cell::Unchanged,
            ZERO_DATE_LENGTH => Cell::ZeroDate,
            length => Cell::Text(self.0.split_off(..length as usize)?),
        })
    }
}
