//! Decodes version 1 of the `pgoutput` protocol, in which a transaction is sent only once it has committed.

use std::collections::HashMap;
use std::ops::{ControlFlow, Range};

use bytes::Buf;
use serde::Deserialize;
use tailrace_connector_api::{Cell, LogEvent, LogEventHandler, LogTable, RowImage};
use tailrace_model::{Error, LogPosition, Result};

use super::definition::TableDefinition;

/// The start of 2000, from which PostgreSQL counts, in microseconds since 1970.
const POSTGRES_EPOCH: i64 = 946_684_800_000_000;
/// The start and end positions of the data, and the server's clock.
const DATA_HEADER_BYTES: usize = 24;

/// A job's entry for a relation.
struct TableMapping {
    table_index: usize,
    column_names: Vec<String>,
    definition: TableDefinition,
    key_column_count: usize,
    propagates_deletes: bool,
    /// For each of `column_names`, its index in the relation's tuples. `None` before the column was added.
    tuple_indexes: Vec<Option<usize>>,
    /// Whether the relation's old tuples have the key.
    has_identity: bool,
    /// From this LSN on, the relation's columns are not the expected ones, as after a rename that was later undone.
    mismatch_lsn: i64,
}

/// The location of a value in its message.
#[derive(Clone)]
enum Field {
    Null,
    Unchanged,
    Text(Range<usize>),
}

#[derive(Default)]
pub struct PgoutputDecoder {
    /// By relation oid.
    mappings: HashMap<u32, Vec<TableMapping>, foldhash::fast::RandomState>,
    timeline: i32,
    /// Set within a transaction.
    commit_lsn: Option<i64>,
    /// The relation that was described since the last change. A partition is, before its first change.
    described_oid: Option<u32>,
    old_tuple: Vec<Field>,
    new_tuple: Vec<Field>,
    old_image: RowImage,
    new_image: RowImage,
}

impl TableMapping {
    fn has_lost_partition(&self, oid: u32) -> bool {
        self.propagates_deletes && oid != self.definition.oid && !self.definition.attachments.contains_key(&oid)
    }

    fn find_mismatch_lsn(&self) -> i64 {
        let TableDefinition { columns, added_columns, .. } = &self.definition;
        let names = self.column_names.iter().zip(&self.tuple_indexes);
        let missing = names.clone().filter(|(_, index)| index.is_none());
        let mut present: Vec<_> =
            names.filter_map(|(name, index)| index.zip(columns.get(name).map(|column| column.number))).collect();
        present.sort_unstable();
        let is_ordered = present.is_sorted_by_key(|(_, number)| *number);
        missing
            .map(|(name, _)| added_columns.get(name).copied().unwrap_or(0))
            .fold(if is_ordered { i64::MAX } else { 0 }, i64::min)
    }
}

impl PgoutputDecoder {
    pub fn new(tables: &[LogTable], timeline: i32) -> Result<Self> {
        let mut decoder = Self { timeline, ..Self::default() };
        for (table_index, table) in tables.iter().enumerate() {
            let definition = TableDefinition::deserialize(&table.definition)?;
            decoder.mappings.entry(definition.oid).or_default().push(TableMapping {
                table_index,
                column_names: table.columns.iter().map(|column| column.name.clone()).collect(),
                definition,
                key_column_count: table.key_column_count,
                propagates_deletes: table.propagates_deletes,
                tuple_indexes: Vec::new(),
                has_identity: false,
                mismatch_lsn: 0,
            });
        }
        Ok(decoder)
    }

    /// `message` is the content of one `CopyData`.
    pub fn decode_message(&mut self, message: &[u8], handler: &mut LogEventHandler<'_>) -> Result<ControlFlow<()>> {
        self.try_decode_message(message, handler).ok_or_else(|| {
            let prefix = &message[..message.len().min(DATA_HEADER_BYTES + 2)];
            Error::permanent(format!(
                "the source sent an unknown or malformed replication message: {}",
                prefix.escape_ascii()
            ))
        })
    }

    fn try_decode_message(&mut self, message: &[u8], handler: &mut LogEventHandler<'_>) -> Option<ControlFlow<()>> {
        let (message_type, mut body) = match message {
            // A keepalive has the position up to which the server has decoded.
            [b'k', body @ ..] => (b'k', body),
            [b'w', data @ ..] => data.get(DATA_HEADER_BYTES..)?.split_first().map(|(first, body)| (*first, body))?,
            _ => return None,
        };
        match message_type {
            b'k' if self.commit_lsn.is_some() => {}
            b'k' => return Some(handler(LogEvent::Commit(LogPosition::new(body.try_get_i64().ok()?, self.timeline)))),
            b'B' => {
                let offset = *self.commit_lsn.insert(body.try_get_i64().ok()?);
                let _ = handler(LogEvent::Begin { offset, time: body.try_get_i64().ok()? + POSTGRES_EPOCH });
            }
            b'C' => {
                self.commit_lsn = None;
                // The flags and the start of the commit record precede its end.
                let end_lsn = body.get(9..)?.try_get_i64().ok()?;
                return Some(handler(LogEvent::Commit(LogPosition::new(end_lsn, self.timeline))));
            }
            b'R' => self.decode_relation(body)?,
            b'I' | b'U' | b'D' => self.decode_row(message_type, body, handler)?,
            b'T' => {
                self.described_oid = None;
                // The number of relations and the options precede the oids.
                for oid in body.get(5..)?.as_chunks().0 {
                    for mapping in self.mappings.get(&u32::from_be_bytes(*oid)).into_iter().flatten() {
                        let _ = handler(LogEvent::Truncate { table: mapping.table_index });
                    }
                }
            }
            // A custom type's name, and a transaction's replication origin.
            b'Y' | b'O' => {}
            _ => return None,
        }
        Some(ControlFlow::Continue(()))
    }

    fn decode_relation(&mut self, mut body: &[u8]) -> Option<()> {
        let Some(mappings) = self.mappings.get_mut(self.described_oid.insert(body.try_get_u32().ok()?)) else {
            return Some(());
        };
        let _schema = read_name(&mut body)?;
        let _table = read_name(&mut body)?;
        let _replica_identity = body.try_get_u8().ok()?;
        let mut columns = HashMap::new();
        for index in 0..usize::from(body.try_get_u16().ok()?) {
            let is_identity = body.try_get_u8().ok()? & 1 == 1;
            columns.insert(read_name(&mut body)?, (index, is_identity));
            let _type_and_modifier = body.try_get_u64().ok()?;
        }
        for mapping in mappings {
            let found = mapping.column_names.iter().map(|name| columns.get(name.as_bytes()));
            mapping.has_identity =
                found.clone().take(mapping.key_column_count).all(|column| matches!(column, Some((_, true))));
            mapping.tuple_indexes = found.map(|column| column.map(|(index, _)| *index)).collect();
            mapping.mismatch_lsn = mapping.find_mismatch_lsn();
        }
        Some(())
    }

    fn decode_row(&mut self, operation: u8, body: &[u8], handler: &mut LogEventHandler<'_>) -> Option<()> {
        let mut rest = body;
        let described_oid = self.described_oid.take();
        let Some(mappings) = self.mappings.get(&rest.try_get_u32().ok()?) else { return Some(()) };
        self.old_tuple.clear();
        self.new_tuple.clear();
        while let Ok(tuple_type) = rest.try_get_u8() {
            let tuple = if tuple_type == b'N' { &mut self.new_tuple } else { &mut self.old_tuple };
            for _ in 0..rest.try_get_u16().ok()? {
                tuple.push(match rest.try_get_u8().ok()? {
                    b'n' => Field::Null,
                    b'u' => Field::Unchanged,
                    b't' => {
                        let length = rest.try_get_u32().ok()? as usize;
                        let start = body.len() - rest.len();
                        rest = rest.get(length..)?;
                        Field::Text(start..start + length)
                    }
                    _ => return None,
                });
            }
        }
        let get_cell = |tuple: &[Field], index: Option<usize>| match index.and_then(|index| tuple.get(index)) {
            None | Some(Field::Null) => Cell::Null,
            Some(Field::Unchanged) => Cell::Unchanged,
            Some(Field::Text(range)) => Cell::Text(&body[range.clone()]),
        };
        for mapping in mappings {
            let TableMapping {
                table_index: table, key_column_count, tuple_indexes, has_identity, mismatch_lsn, ..
            } = mapping;
            // An update has an old tuple only if its key has changed or is stored out of line, or its identity is full.
            let key_tuple = if self.old_tuple.is_empty() { &self.new_tuple } else { &self.old_tuple };
            let mut has_key = *has_identity;
            self.old_image.clear();
            for index in tuple_indexes.iter().take(*key_column_count) {
                let cell = get_cell(key_tuple, *index);
                has_key &= cell.get_text().is_some();
                self.old_image.push(cell);
            }
            self.new_image.clear();
            for index in tuple_indexes.iter().filter(|_| operation != b'D') {
                self.new_image.push(match get_cell(&self.new_tuple, *index) {
                    Cell::Unchanged if let old @ Cell::Text(_) = get_cell(&self.old_tuple, *index) => old,
                    cell => cell,
                });
            }
            let _ = handler(match has_key {
                _ if self.commit_lsn? >= *mismatch_lsn => {
                    LogEvent::Invalidate { table: *table, reason: "a row changed while the table had other columns" }
                }
                _ if described_oid.is_some_and(|oid| mapping.has_lost_partition(oid)) => {
                    LogEvent::Invalidate { table: *table, reason: "a partition has been dropped or detached" }
                }
                true => {
                    let old = (operation != b'I').then_some(&self.old_image);
                    LogEvent::Row { table: *table, old, new: (operation != b'D').then_some(&self.new_image) }
                }
                false => LogEvent::Invalidate {
                    table: *table,
                    reason: "a row changed while the table's replica identity lacked its key",
                },
            });
        }
        Some(())
    }
}

fn read_name<'a>(body: &mut &'a [u8]) -> Option<&'a [u8]> {
    let name = std::ffi::CStr::from_bytes_until_nul(body).ok()?.to_bytes();
    body.advance(name.len() + 1);
    Some(name)
}
