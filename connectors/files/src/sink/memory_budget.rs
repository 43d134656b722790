//! The memory budget for row groups and upload parts, shared by all splits that this process is writing.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::store::PART_BYTES;

const TOTAL_BUDGET_BYTES: usize = 32 << 20;
/// A row group is buffered in memory until it is complete.
const MAX_ROW_GROUP_BYTES: usize = 16 << 20;
const MIN_ROW_GROUP_BYTES: usize = 4 << 20;
/// A column writer allocates before its first row, so without this minimum a wide table would get tiny row groups.
const MIN_COLUMN_BYTES: usize = 256 << 10;
/// S3's minimum part size.
const MIN_PART_BYTES: usize = 5 << 20;

static ACTIVE_WRITER_COUNT: AtomicUsize = AtomicUsize::new(0);

/// One split's part of the budget. It changes with the number of active writers.
pub struct WriterMemoryBudget {
    column_count: usize,
}

impl WriterMemoryBudget {
    pub fn acquire(column_count: usize) -> Self {
        ACTIVE_WRITER_COUNT.fetch_add(1, Ordering::Relaxed);
        Self { column_count }
    }

    pub fn row_group_bytes(&self) -> usize {
        compute_row_group_bytes(ACTIVE_WRITER_COUNT.load(Ordering::Relaxed), self.column_count)
    }

    pub fn part_bytes(&self) -> usize {
        self.row_group_bytes().clamp(MIN_PART_BYTES, PART_BYTES)
    }
}

impl Drop for WriterMemoryBudget {
    fn drop(&mut self) {
        ACTIVE_WRITER_COUNT.fetch_sub(1, Ordering::Relaxed);
    }
}

fn compute_row_group_bytes(writer_count: usize, column_count: usize) -> usize {
    let writer_bytes = TOTAL_BUDGET_BYTES / writer_count;
    writer_bytes.max(column_count * MIN_COLUMN_BYTES).clamp(MIN_ROW_GROUP_BYTES, MAX_ROW_GROUP_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_writers_get_smaller_row_groups() {
        assert_eq!(
            [1, 2, 4, 8, 64].map(|writer_count| compute_row_group_bytes(writer_count, 16) >> 20),
            [16, 16, 8, 4, 4]
        );
        assert_eq!([32, 1000].map(|column_count| compute_row_group_bytes(8, column_count) >> 20), [8, 16]);
    }
}
