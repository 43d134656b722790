//! Log-based capture, through logical replication with `pgoutput`.

mod connection;
mod definition;
mod pgoutput;
mod reader;
mod setup;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use definition::{TableDefinition, read_definitions};
use serde::Deserialize;
use serde_json::Value;
use tailrace_connector_api::{BatchHandler, CaptureRequirements, LogReader, LogSource, LogStatus, LogTable, Source};
use tailrace_model::{
    Column, DataType, Error, ErrorKind, LogPosition, Result, TableName, TableSpec, ids, parenthesize, quote_identifier,
    quote_literal,
};
use tailrace_sql_source::build_missing_table_error;
use tailrace_sql_source::capture::get_table_name;
use tokio::sync::Semaphore;

pub use connection::ReplicationConnection;

use crate::key_list::{build_rows_relation, look_up_rows};
use crate::source::PostgresSource;

/// A server has ten slots by default, and each snapshot needs one for a moment.
static TEMPORARY_SLOTS: Semaphore = Semaphore::const_new(3);
/// Precedes the attempt epoch at the end of a reader's `application_name`.
const READER_ROLE: &str = "log ";

/// A snapshot that can be imported while its connection is open.
pub struct ExportedSnapshot {
    pub id: String,
    pub connection: ReplicationConnection,
    _permit: tokio::sync::SemaphorePermit<'static>,
}

fn parse_lsn(text: &str) -> Result<i64> {
    let parse = || {
        let (high, low) = text.split_once('/')?;
        Some(i64::from_str_radix(high, 16).ok()? << 32 | i64::from_str_radix(low, 16).ok()?)
    };
    parse().ok_or_else(|| Error::permanent(format!("the server returned \"{text}\", which is not an LSN")))
}

async fn read_timeline(connection: &mut ReplicationConnection) -> Result<i32> {
    let timeline = connection.query("IDENTIFY_SYSTEM").await?.get(1).and_then(|timeline| timeline.parse().ok());
    timeline.ok_or_else(|| Error::permanent("IDENTIFY_SYSTEM returned no timeline"))
}

/// Returns each column's name, and the SQL that follows `::` to give a value its type and collation.
fn list_casts<'a>(table: &LogTable, names: impl Iterator<Item = &'a str>) -> Result<Vec<(&'a str, String)>> {
    let definition = TableDefinition::deserialize(&table.definition)?;
    let build_cast = |name: &'a str| {
        let column =
            definition.columns.get(name).ok_or_else(|| Error::transient("the table's definition has changed"))?;
        let collation = column.collation.as_ref().map(|collation| format!(" COLLATE {collation}"));
        Ok((name, column.sql_type.clone() + &collation.unwrap_or_default()))
    };
    names.map(build_cast).collect()
}

fn list_column_names(batch: &RecordBatch) -> impl Iterator<Item = &str> {
    batch.schema_ref().fields().iter().map(|field| field.name().as_str())
}

fn borrow_casts<'a>(casts: &'a [(&str, String)]) -> Vec<(&'a str, &'a str)> {
    casts.iter().map(|(name, cast)| (*name, cast.as_str())).collect()
}

#[async_trait]
impl LogSource for PostgresSource {
    fn get_database_name(&self) -> String {
        self.client.config.get_connected_host().0.get_dbname().unwrap_or_default().to_owned()
    }

    fn has_slots(&self) -> bool {
        true
    }

    fn format_offset(&self, offset: i64) -> String {
        format!("{:X}/{:X}", offset >> 32, offset as u32)
    }

    async fn inspect_table(&mut self, capture: &str, table: &TableSpec) -> Result<CaptureRequirements> {
        self.release_snapshot().await?;
        setup::inspect_table(&self.client, capture, table).await
    }

    async fn read_definition(&mut self, capture: &str, table: &TableSpec) -> Result<(Value, Vec<Column>)> {
        let name = get_table_name(table)?;
        let definition = read_definitions(&self.client, capture, &[name]).await?.remove(0);
        let mut definition = definition.ok_or_else(|| build_missing_table_error(name, &[]))?;
        definition.retain_captured_columns(table);
        // The worker only passes these values back to the server, which casts them by the definition.
        let columns = definition.columns.keys().map(|name| Column::new(name, DataType::from_name("text"))).collect();
        Ok((serde_json::to_value(definition)?, columns))
    }

    async fn compare_definitions(
        &self,
        table: &TableSpec,
        saved: &Value,
        current: &mut Value,
    ) -> Result<Option<String>> {
        let saved = TableDefinition::deserialize(saved)?;
        let mut definition = TableDefinition::deserialize(&*current)?;
        let change = saved.find_unlogged_change(&self.client, table, &definition).await?;
        let lsn =
            self.client.query_one("SELECT pg_current_wal_insert_lsn() - '0/0' AS lsn").await?.get_number("lsn")?;
        definition.record_added_columns(&saved, lsn);
        *current = serde_json::to_value(definition)?;
        Ok(change)
    }

    async fn list_redefined_tables(&self, capture: &str, tables: &[LogTable]) -> Result<Vec<usize>> {
        let names: Vec<_> = tables.iter().map(|table| &table.name).collect();
        let mut indexes = Vec::new();
        for (index, current) in read_definitions(&self.client, capture, &names).await?.into_iter().enumerate() {
            let planned = TableDefinition::deserialize(&tables[index].definition)?;
            indexes.extend(current.is_none_or(|current| !planned.is_still_valid(current)).then_some(index));
        }
        Ok(indexes)
    }

    /// Only a new slot has a snapshot that matches a position exactly, so each table gets a temporary one.
    async fn begin_snapshot(&mut self, capture: &str, table: &TableSpec) -> Result<LogPosition> {
        self.release_snapshot().await?;
        setup::set_up_table(&self.client, capture, table).await?;
        let permit = TEMPORARY_SLOTS.acquire().await.expect("the semaphore is never closed");
        let mut connection = ReplicationConnection::connect(&self.client, "snapshot").await?;
        let timeline = read_timeline(&mut connection).await?;
        let slot = format!("tailrace_snapshot_{}", ids::generate_random_hex(8));
        let row = connection
            .query(&format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT"))
            .await?;
        let [_, lsn, id, ..] = &row[..] else {
            return Err(Error::permanent("CREATE_REPLICATION_SLOT returned no snapshot"));
        };
        self.log_snapshot = Some(ExportedSnapshot { id: id.clone(), connection, _permit: permit });
        Ok(LogPosition::new(parse_lsn(lsn)?, timeline))
    }

    async fn read_status(&self, capture: &str, position: LogPosition) -> Result<LogStatus> {
        let slot = setup::read_slot(&self.client, capture).await?;
        // With `synchronous_commit = off`, a committed transaction may not have been written yet.
        let sql = "SELECT pg_current_wal_insert_lsn() - '0/0' AS end, pg_current_wal_lsn() - '0/0' AS written, \
            ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int AS timeline, \
            (extract(epoch FROM clock_timestamp()) * 1000000)::bigint AS time";
        let server = self.client.query_one(sql).await?;
        let written: i64 = server.get_number("written")?;
        let start_offset = match &slot {
            None => Err(format!("the replication slot {capture} does not exist in the source")),
            Some(slot) if slot.get_bool("is_valid") => Ok(slot.get_number("confirmed")?),
            Some(_) => Err(format!(
                "the source has invalidated the replication slot {capture}, as `max_slot_wal_keep_size` allows"
            )),
        };
        let restart =
            slot.filter(|slot| slot.get("restart").is_some()).map_or(Ok(written), |slot| slot.get_number("restart"))?;
        Ok(LogStatus {
            start_offset,
            end: LogPosition::new(server.get_number("end")?, server.get_number("timeline")?),
            lag_bytes: (written - position.offset).max(0) as u64,
            retained_bytes: (written - restart).max(0) as u64,
            time: server.get_number("time")?,
        })
    }

    async fn find_epoch_end(&self, epoch: i32) -> Result<Option<i64>> {
        let mut connection = ReplicationConnection::connect(&self.client, "history").await?;
        let timeline = read_timeline(&mut connection).await?;
        let history =
            if timeline > 1 { connection.query(&format!("TIMELINE_HISTORY {timeline}")).await?.pop() } else { None };
        connection.close().await;
        // Each line has a past timeline, the LSN at which it ended, and a reason.
        let prefix = format!("{epoch}\t");
        let line = history.iter().flat_map(|history| history.lines()).find_map(|line| line.strip_prefix(&prefix));
        line.and_then(|line| line.split('\t').next()).map(parse_lsn).transpose()
    }

    async fn open_reader(
        &self,
        capture: &str,
        tables: &[LogTable],
        start: LogPosition,
        attempt_epoch: u64,
    ) -> Result<Box<dyn LogReader>> {
        let client = &self.client;
        let is_predecessor = |name: &str| {
            let epoch =
                name.strip_prefix("tailrace ").and_then(|name| name.rsplit_once(READER_ROLE)?.1.parse::<u64>().ok());
            epoch.is_some_and(|epoch| epoch <= attempt_epoch)
        };
        if let Some(reader) = setup::wait_for_slot(client, capture, is_predecessor).await? {
            return Err(Error::new(ErrorKind::Busy, format!("waiting, since {reader}")));
        }
        // The server sends only WAL that it has flushed, so on an idle source a run would wait for its end position.
        client
            .run_transaction(
                "SET LOCAL synchronous_commit = local;SELECT pg_logical_emit_message(true, 'tailrace', '')",
            )
            .await?;
        let mut connection = ReplicationConnection::connect(client, &format!("{READER_ROLE}{attempt_epoch}")).await?;
        let timeline = read_timeline(&mut connection).await?;
        let decoder = pgoutput::PgoutputDecoder::new(tables, timeline)?;
        let name = quote_identifier(capture);
        let lsn = self.format_offset(start.offset);
        let options = format!("proto_version '1', publication_names {}", quote_literal(&name));
        connection.query(&format!("START_REPLICATION SLOT {name} LOGICAL {lsn} ({options})")).await?;
        Ok(Box::new(reader::SlotReader::new(connection, decoder)))
    }

    async fn filter_rows(&self, table: &LogTable, rows: &RecordBatch) -> Result<Vec<usize>> {
        let relation = build_rows_relation(rows, &borrow_casts(&list_casts(table, list_column_names(rows))?));
        let filter = parenthesize(table.filter.as_deref().unwrap_or("true"));
        let sql =
            format!("SELECT _tailrace_index FROM {relation} AS {} WHERE {filter}", quote_identifier(&table.name.table));
        self.client.run_transaction(&sql).await?.iter().map(|row| row.get_number("_tailrace_index")).collect()
    }

    async fn look_up_rows(
        &self,
        table: &LogTable,
        keys: &RecordBatch,
        columns: &[Column],
        handler: &mut BatchHandler<'_>,
    ) -> Result<()> {
        let client = &self.client;
        let casts = list_casts(table, list_column_names(keys))?;
        let transaction = async {
            client.execute_batch(&client.build_begin_sql("READ ONLY")).await?;
            look_up_rows(client, &table.name.to_sql(), (keys, &borrow_casts(&casts)), columns, handler).await?;
            client.execute_batch("COMMIT").await
        };
        client.rollback_on_error(transaction.await).await
    }

    async fn retain_tables(&self, capture: &str, tables: &[&TableName]) -> Result<()> {
        setup::retain_tables(&self.client, capture, tables).await
    }

    async fn drop_capture(&mut self, capture: &str) -> Result<()> {
        self.release_snapshot().await?;
        setup::drop_capture(&self.client, capture).await
    }
}
