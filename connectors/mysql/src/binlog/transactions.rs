//! Tracks the binlog's transactions, and holds back an XA transaction's changes until it commits.

use std::collections::{BTreeSet, HashMap};
use std::ops::ControlFlow;

use tailrace_connector_api::{LogEvent, LogEventHandler, RowImage};
use tailrace_model::LogPosition;

/// Above this, a prepared transaction's tables get snapshots instead of its rows.
const MAX_PREPARED_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Transaction {
    start_offset: i64,
    /// Whether it is one statement, with no event that ends it.
    pub is_standalone: bool,
    pub is_xa: bool,
    pub xa_id: String,
    changed_tables: BTreeSet<usize>,
    /// For an XA transaction: each change's table, old row and new row.
    rows: Vec<(usize, Option<RowImage>, Option<RowImage>)>,
    byte_count: usize,
    invalidations: Vec<(usize, String)>,
}

#[derive(Default)]
pub struct TransactionTracker {
    pub current: Option<Transaction>,
    /// By XA id.
    prepared: HashMap<String, Transaction>,
}

impl TransactionTracker {
    pub fn begin(&mut self, offset: i64, time: i64, handler: &mut LogEventHandler<'_>) -> &mut Transaction {
        let _ = handler(LogEvent::Begin { offset, time });
        self.current.insert(Transaction { start_offset: offset, ..Transaction::default() })
    }

    pub fn add_row(
        &mut self,
        table: usize,
        old: Option<&RowImage>,
        new: Option<&RowImage>,
        handler: &mut LogEventHandler<'_>,
    ) {
        let Some(transaction) = &mut self.current else { return };
        transaction.changed_tables.insert(table);
        if !transaction.is_xa {
            let _ = handler(LogEvent::Row { table, old, new });
            return;
        }
        transaction.byte_count +=
            old.iter().chain(&new).map(|image| image.as_bytes().len() + size_of::<RowImage>()).sum::<usize>();
        if transaction.byte_count <= MAX_PREPARED_BYTES {
            transaction.rows.push((table, old.cloned(), new.cloned()));
        }
    }

    pub fn invalidate(&mut self, table: usize, reason: &str, handler: &mut LogEventHandler<'_>) {
        match self.current.as_mut().filter(|transaction| transaction.is_xa) {
            Some(transaction) if transaction.invalidations.iter().any(|(other, _)| *other == table) => {}
            Some(transaction) => transaction.invalidations.push((table, reason.to_owned())),
            None => _ = handler(LogEvent::Invalidate { table, reason }),
        }
    }

    /// The binlog has rolled-back rows only if their transaction has also changed a table that cannot roll back.
    pub fn roll_back(&mut self, handler: &mut LogEventHandler<'_>) {
        for table in self.current.as_ref().map(|transaction| transaction.changed_tables.clone()).unwrap_or_default() {
            self.invalidate(table, "the binlog has rows that were rolled back", handler);
        }
    }

    /// Returns the current transaction's XA id.
    pub fn prepare(&mut self) -> String {
        let transaction = self.current.take().unwrap_or_default();
        let xa_id = transaction.xa_id.clone();
        self.prepared.insert(xa_id.clone(), transaction);
        xa_id
    }

    pub fn discard_prepared(&mut self, xa_id: &str) {
        self.prepared.remove(xa_id);
    }

    /// Delivers the changes of `xa_id` as part of the current transaction.
    pub fn commit_prepared(&mut self, xa_id: &str, table_count: usize, handler: &mut LogEventHandler<'_>) {
        let Some(transaction) = self.prepared.remove(xa_id) else {
            let reason = "an XA transaction that was prepared before the snapshot has committed";
            return (0..table_count).for_each(|table| _ = handler(LogEvent::Invalidate { table, reason }));
        };
        let is_incomplete = transaction.byte_count > MAX_PREPARED_BYTES;
        let oversized = transaction
            .changed_tables
            .iter()
            .filter(|_| is_incomplete)
            .map(|table| (*table, "an XA transaction is too large to hold"));
        for (table, reason) in
            transaction.invalidations.iter().map(|(table, reason)| (*table, reason.as_str())).chain(oversized)
        {
            let _ = handler(LogEvent::Invalidate { table, reason });
        }
        for (table, old, new) in &transaction.rows {
            let _ = handler(LogEvent::Row { table: *table, old: old.as_ref(), new: new.as_ref() });
        }
    }

    /// Ends the current transaction, if there is one, at `position`.
    pub fn commit(&mut self, position: LogPosition, handler: &mut LogEventHandler<'_>) -> ControlFlow<()> {
        self.current = None;
        let restart_offset =
            self.prepared.values().map(|transaction| transaction.start_offset).fold(position.offset, i64::min);
        handler(LogEvent::Commit(LogPosition { restart_offset, ..position }))
    }
}
