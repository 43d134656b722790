//! Reads the binlog's events. An event of an unknown type is an error, since it may have rows.

use std::collections::HashMap;
use std::io;
use std::ops::ControlFlow;

use async_trait::async_trait;
use futures::{FutureExt, StreamExt};
use mysql_async::BinlogStream;
use mysql_common::binlog::events::{Event, EventData, RowsEventData};
use tailrace_connector_api::{LogEvent, LogEventHandler, LogReader, RowImage};
use tailrace_model::{Error, LogPosition, Result};

use super::rows::RowDecoder;
use super::statement::{Statement, StatementEffect};
use super::transactions::TransactionTracker;
use super::{build_offset, split_offset};
use crate::errors::classify_error;

const MAX_EVENTS_PER_CALL: usize = 1000;

/// The event types that the library does not know.
const MYSQL_HEARTBEAT_V2: u8 = 41;
const MARIADB_GTID: u8 = 162;
/// An annotation, a checkpoint, a list of GTIDs, and the start of encryption.
const MARIADB_INFORMATIONAL: [u8; 4] = [160, 161, 163, 164];
const MARIADB_FLAGS_INDEX: usize = 12;
const MARIADB_STANDALONE_FLAG: u8 = 1;
const MARIADB_PREPARED_XA_FLAG: u8 = 64;
const ER_SOURCE_FATAL_ERROR_READING_BINLOG: u16 = 1236;

pub struct BinlogReader {
    pub stream: BinlogStream,
    pub decoder: EventDecoder,
}

#[derive(Default)]
pub struct EventDecoder {
    tables: Vec<RowDecoder>,
    /// The indexes in `tables`, by schema and table name.
    indexes_by_name: HashMap<(String, String), Vec<usize>>,
    /// The same, by the ids of the current transaction's table maps.
    indexes_by_id: HashMap<u64, Vec<usize>>,
    /// The end of the last event.
    position: LogPosition,
    /// Whether the events' checksums are known. The first rotation precedes that, and only repeats the request.
    has_format: bool,
    transactions: TransactionTracker,
    images: [RowImage; 2],
}

#[async_trait]
impl LogReader for BinlogReader {
    async fn read_events(&mut self, handler: &mut LogEventHandler<'_>) -> Result<()> {
        let mut next = self.stream.next().await;
        for event_count in 1.. {
            let event = next
                .ok_or_else(|| Error::transient("the source has ended the binlog stream"))?
                .map_err(classify_stream_error)?;
            let flow = self.decoder.decode_event(&event, handler).map_err(|error| {
                let (file_index, offset) = split_offset(self.decoder.position.offset);
                Error::permanent(format!("cannot read binlog file {file_index} near offset {offset}: {error}"))
            })?;
            if flow.is_break() || event_count == MAX_EVENTS_PER_CALL {
                break;
            }
            let Some(ready) = self.stream.next().now_or_never() else { break };
            next = ready;
        }
        Ok(())
    }

    async fn close(self: Box<Self>) {
        let _ = self.stream.close().await;
    }
}

/// The server gives one error code to every position that it cannot read from, often with a misleading message.
fn classify_stream_error(error: mysql_async::Error) -> Error {
    match error {
        mysql_async::Error::Server(error) if error.code == ER_SOURCE_FATAL_ERROR_READING_BINLOG => {
            Error::permanent(format!(
                "the source cannot send its binlog: {}. If the binlog was reset, run the job once with --backfill",
                error.message
            ))
        }
        error => classify_error(error),
    }
}

impl EventDecoder {
    pub fn new(tables: Vec<RowDecoder>, position: LogPosition) -> Self {
        let mut indexes_by_name = HashMap::<_, Vec<_>>::new();
        for (index, RowDecoder { definition, .. }) in tables.iter().enumerate() {
            indexes_by_name.entry((definition.schema.clone(), definition.table.clone())).or_default().push(index);
        }
        Self { tables, indexes_by_name, position, ..Self::default() }
    }

    fn decode_event(&mut self, event: &Event, handler: &mut LogEventHandler<'_>) -> io::Result<ControlFlow<()>> {
        let header = event.header();
        let event_type = header.event_type_raw();
        let time = i64::from(header.timestamp()) * 1_000_000;
        let data = event.read_data()?;
        if matches!(data, Some(EventData::HeartbeatEvent)) || event_type == MYSQL_HEARTBEAT_V2 {
            return Ok(ControlFlow::Continue(()));
        }
        let start_offset = self.position.offset;
        self.advance_position(header.log_pos(), matches!(data, Some(EventData::FormatDescriptionEvent(_))));
        let mut ends_transaction = self.transactions.current.is_none();
        let begin_time = match &data {
            Some(EventData::GtidEvent(gtid)) => Some(gtid.immediate_commit_timestamp() as i64),
            Some(EventData::AnonymousGtidEvent(anonymous)) => Some(anonymous.0.immediate_commit_timestamp() as i64),
            _ => (event_type == MARIADB_GTID).then_some(time),
        };
        if let Some(commit_time) = begin_time {
            // The library delivers no event of a compressed transaction that it cannot decompress.
            if self.transactions.current.is_some() {
                return Err(io::Error::other("a transaction has no end"));
            }
            let flags = event.data().get(MARIADB_FLAGS_INDEX).copied().filter(|_| event_type == MARIADB_GTID);
            let transaction =
                self.transactions.begin(start_offset, if commit_time > 0 { commit_time } else { time }, handler);
            transaction.is_standalone = flags.is_none_or(|flags| flags & MARIADB_STANDALONE_FLAG != 0);
            transaction.is_xa = flags.is_some_and(|flags| flags & MARIADB_PREPARED_XA_FLAG != 0);
            self.indexes_by_id.clear();
            return Ok(ControlFlow::Continue(()));
        }
        match data {
            Some(EventData::FormatDescriptionEvent(_)) => self.has_format = true,
            Some(EventData::RotateEvent(rotation)) if self.has_format => {
                self.position.offset = build_offset(&rotation.name(), rotation.position()).map_err(io::Error::other)?;
            }
            Some(EventData::TableMapEvent(map)) => {
                let name = (map.database_name().into_owned(), map.table_name().into_owned());
                let indexes = self.indexes_by_name.get(&name).cloned().unwrap_or_default();
                indexes.iter().for_each(|index| self.tables[*index].set_layout(&map));
                self.indexes_by_id.insert(map.table_id(), indexes);
            }
            Some(EventData::RowsEvent(rows)) => self.decode_rows(&rows, handler),
            Some(EventData::QueryEvent(query)) => {
                ends_transaction |= self.decode_statement(&Statement::new(&query.schema(), &query.query()), handler);
            }
            Some(EventData::ExecuteLoadQueryEvent(load)) => {
                ends_transaction |= self.decode_statement(&Statement::new(&load.schema(), &load.query()), handler);
            }
            Some(EventData::XidEvent(_)) => ends_transaction = true,
            Some(EventData::XaPrepareLogEvent(body)) => {
                let xa_id = self.transactions.prepare();
                let is_one_phase = body.first() == Some(&1);
                if is_one_phase {
                    self.transactions.commit_prepared(&xa_id, self.tables.len(), handler);
                }
                ends_transaction = true;
            }
            Some(EventData::IncidentEvent(_)) => {
                if ends_transaction {
                    self.transactions.begin(start_offset, time, handler);
                }
                let reason = "the source reports that its binlog lacks some changes";
                (0..self.tables.len()).for_each(|table| self.transactions.invalidate(table, reason, handler));
                ends_transaction = true;
            }
            // The library delivers a compressed transaction's events next. The others describe a statement or the log.
            Some(
                EventData::TransactionPayloadEvent(_)
                | EventData::RotateEvent(_)
                | EventData::StopEvent
                | EventData::PreviousGtidsEvent(_)
                | EventData::RowsQueryEvent(_)
                | EventData::IgnorableEvent(_)
                | EventData::TransactionContextEvent(_)
                | EventData::ViewChangeEvent(_)
                | EventData::IntvarEvent(_)
                | EventData::RandEvent(_)
                | EventData::UserVarEvent(_)
                | EventData::BeginLoadQueryEvent(_)
                | EventData::AppendBlockEvent(_)
                | EventData::DeleteFileEvent(_),
            ) => {}
            None if MARIADB_INFORMATIONAL.contains(&event_type) => {}
            _ => {
                let hint = "if `log_bin_compress` is on, turn it off; then run FLUSH BINARY LOGS, and run the job once with --backfill";
                return Err(io::Error::other(format!("the event type {event_type} is not supported; {hint}")));
            }
        }
        // A reader cannot start beyond 4 GiB of a file, so the transactions there end with the rotation that follows.
        if ends_transaction && u32::try_from(split_offset(self.position.offset).1).is_ok() {
            return Ok(self.transactions.commit(self.position, handler));
        }
        self.transactions.current.take_if(|_| ends_transaction);
        Ok(ControlFlow::Continue(()))
    }

    /// `end` has the low 32 bits of an event's end, or is zero for one that is not stored by itself.
    fn advance_position(&mut self, end: u32, is_format: bool) {
        let current = self.position.offset as u32;
        // The server also sends a file's format, with its original position, to a reader that starts after it.
        if end != 0 && !(is_format && end < current) {
            self.position.offset += i64::from(end.wrapping_sub(current));
        }
    }

    /// Returns whether the statement ends its transaction.
    fn decode_statement(&mut self, statement: &Statement<'_>, handler: &mut LogEventHandler<'_>) -> bool {
        let Some(transaction) = &mut self.transactions.current else { return true };
        let is_standalone = transaction.is_standalone;
        let xa_id = statement.text.splitn(3, ' ').nth(2).unwrap_or_default();
        match statement.list_first_words() {
            [first @ "begin", ..] | [first @ "xa", "start", ..] => {
                transaction.is_standalone = false;
                transaction.is_xa = first == "xa";
                return false;
            }
            ["commit", ..] => return true,
            ["rollback", second, ..] => {
                self.transactions.roll_back(handler);
                return second != "to";
            }
            ["xa", "end", ..] => transaction.xa_id = xa_id.to_owned(),
            ["xa", "commit", ..] => self.transactions.commit_prepared(xa_id, self.tables.len(), handler),
            ["xa", "rollback", ..] => self.transactions.discard_prepared(xa_id),
            _ => {
                for (table, RowDecoder { definition, .. }) in self.tables.iter().enumerate() {
                    match statement.find_effect(&definition.schema, &definition.table) {
                        Some(StatementEffect::Truncate) => _ = handler(LogEvent::Truncate { table }),
                        Some(StatementEffect::Invalidate(reason)) => {
                            self.transactions.invalidate(table, &reason, handler)
                        }
                        None => {}
                    }
                }
                // MySQL starts the transaction of `CREATE TABLE ... SELECT` with this suffix.
                if statement.text.ends_with(" START TRANSACTION") {
                    self.transactions.current.iter_mut().for_each(|transaction| transaction.is_standalone = false);
                    return false;
                }
            }
        }
        is_standalone
    }

    fn decode_rows(&mut self, rows: &RowsEventData<'_>, handler: &mut LogEventHandler<'_>) {
        let Self { tables, indexes_by_id, transactions, images: [old, new], .. } = self;
        let images = [rows.columns_before_image(), rows.columns_after_image()];
        let is_full =
            images.iter().flatten().all(|columns| columns.iter().take(rows.num_columns() as usize).all(|bit| *bit));
        let [has_old, has_new] = images.map(|columns| columns.is_some());
        for &table in indexes_by_id.get(&rows.table_id()).into_iter().flatten() {
            let mut decode_all = || {
                if !is_full || matches!(rows, RowsEventData::PartialUpdateRowsEvent(_)) {
                    return Err(io::Error::other(
                        "it is not whole; no session may change `binlog_row_image` or `binlog_row_value_options`",
                    ));
                }
                let mut data = rows.rows_data();
                while !data.is_empty() {
                    for (image, _) in
                        [(&mut *old, has_old), (&mut *new, has_new)].into_iter().filter(|(_, is_present)| *is_present)
                    {
                        tables[table].decode_row(&mut data, image)?;
                    }
                    transactions.add_row(table, has_old.then_some(old), has_new.then_some(new), handler);
                }
                Ok(())
            };
            // This is not an error, since the rows may precede the table's snapshot and its current definition.
            if let Err(error) = decode_all() {
                transactions.invalidate(table, &format!("a row in the binlog cannot be decoded: {error}"), handler);
            }
        }
    }
}
