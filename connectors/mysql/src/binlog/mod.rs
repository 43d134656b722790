//! Log-based capture, through the row-based binlog.

mod definition;
mod json;
mod reader;
mod requirements;
mod rows;
mod statement;
mod transactions;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use definition::{ColumnDefinition, TableDefinition};
use mysql_async::BinlogStreamRequest;
use mysql_async::prelude::Queryable;
use serde::Deserialize;
use serde_json::Value;
use tailrace_codec::text;
use tailrace_connector_api::{BatchHandler, CaptureRequirements, LogReader, LogSource, LogStatus, LogTable};
use tailrace_model::{
    Column, Error, LogPosition, Result, TableSpec, TypeFamily, map_join, parenthesize, quote_literal,
};
use tailrace_sql_source::capture::get_table_name;
use tailrace_sql_source::{Dialect, SqlEngine};

use crate::MysqlClient;
use crate::catalog::{describe_table, query_strings};
use crate::dialect::MysqlDialect;
use crate::errors::classify_error;

/// An offset is a file's index, followed by this many bits of the position in that file. Part of the ledger format.
const FILE_OFFSET_BITS: u32 = 40;
const FIRST_EVENT_POSITION: i64 = 4;
/// The server notices a closed connection only when it writes to it.
const HEARTBEAT_NANOSECONDS: u64 = 1_000_000_000;

fn build_offset(file_name: &str, position: u64) -> Result<i64> {
    let file_index = file_name.rsplit_once('.').and_then(|(_, suffix)| suffix.parse::<i64>().ok());
    let file_index =
        file_index.ok_or_else(|| Error::permanent(format!("\"{file_name}\" is not the name of a binlog file")))?;
    Ok(file_index << FILE_OFFSET_BITS | position as i64)
}

fn parse_offset(file_name: &str, position: &str) -> Result<i64> {
    let position =
        position.parse().map_err(|_| Error::permanent(format!("\"{position}\" is not a binlog position")))?;
    build_offset(file_name, position)
}

fn get_file_start(offset: i64) -> i64 {
    offset >> FILE_OFFSET_BITS << FILE_OFFSET_BITS
}

/// Returns the file's index, and the position in it.
fn split_offset(offset: i64) -> (i64, u64) {
    (offset >> FILE_OFFSET_BITS, offset as u64 & ((1 << FILE_OFFSET_BITS) - 1))
}

impl MysqlClient {
    /// Returns the current file, its size, and the databases that are included in and excluded from the binlog.
    async fn query_log_status(&self) -> Result<[String; 4]> {
        let statement =
            if self.is_mariadb || self.version < (8, 2, 0) { "SHOW MASTER STATUS" } else { "SHOW BINARY LOG STATUS" };
        let status = query_strings::<4>(self, statement)
            .await?
            .pop()
            .ok_or_else(|| Error::permanent("the source's binlog is off"))?;
        self.binlog_base_name.get_or_init(|| status[0].rsplit_once('.').unwrap_or_default().0.to_owned());
        Ok(status)
    }

    async fn query_end_position(&self) -> Result<LogPosition> {
        let [file_name, position, ..] = self.query_log_status().await?;
        let server_id = query_strings::<1>(self, "SELECT @@server_id").await?.concat().concat();
        let server_id: u32 = server_id.parse().map_err(|_| Error::permanent("the source has no `server_id`"))?;
        Ok(LogPosition::new(parse_offset(&file_name, &position)?, server_id.cast_signed()))
    }

    fn format_file_name(&self, file_index: i64) -> String {
        format!("{}.{file_index:06}", self.binlog_base_name.get().map_or("binlog", String::as_str))
    }
}

/// Returns SQL that has the column's type and collation, so that `where` treats it as it would treat the column.
fn format_value(value: Option<&str>, column: &Column, definition: &ColumnDefinition) -> String {
    let Some(value) = value else { return "NULL".to_owned() };
    let literal = MysqlDialect.format_literal(value, &column.data_type);
    let literal = if value == "0000-00-00" && definition.charset.is_empty() { quote_literal(value) } else { literal };
    let type_name = match column.data_type.get_family() {
        // `IS NULL` matches a zero date only in a column that is NOT NULL, which a cast alone is not.
        TypeFamily::Date if !definition.is_nullable => {
            return format!("IFNULL(CAST({literal} AS DATE), DATE '2000-01-01')");
        }
        TypeFamily::Timestamp { .. } if !definition.is_nullable && definition.sql_type.starts_with("datetime") => {
            return format!("IFNULL(CAST({literal} AS DATETIME(6)), TIMESTAMP '2000-01-01 00:00:00')");
        }
        TypeFamily::Date => "DATE",
        TypeFamily::Timestamp { .. } => "DATETIME(6)",
        _ if !definition.charset.is_empty() => {
            let [charset, collation] =
                [&definition.charset, &definition.collation].map(|name| MysqlDialect.quote_identifier(name));
            return format!("CONVERT({literal} USING {charset}) COLLATE {collation}");
        }
        _ => match column.data_type.name.as_str() {
            "bit" => return format!("b{} + 0", quote_literal(value)),
            "real" => "FLOAT",
            "double precision" => "DOUBLE",
            "interval" => "TIME(6)",
            _ if matches!(definition.sql_type.as_str(), "json" | "uuid" | "inet4" | "inet6") => &definition.sql_type,
            _ => return literal,
        },
    };
    format!("CAST({literal} AS {type_name})")
}

#[async_trait]
impl LogSource for MysqlClient {
    fn get_database_name(&self) -> String {
        self.database_name()
    }

    fn has_slots(&self) -> bool {
        false
    }

    fn format_offset(&self, offset: i64) -> String {
        let (file_index, position) = split_offset(offset);
        format!("{}:{position}", self.format_file_name(file_index))
    }

    async fn inspect_table(&mut self, _: &str, table: &TableSpec) -> Result<CaptureRequirements> {
        requirements::inspect_table(self, table).await
    }

    async fn read_definition(&mut self, _: &str, table: &TableSpec) -> Result<(Value, Vec<Column>)> {
        let definition = definition::read_definition(self, table).await?;
        let attributes = describe_table(self, get_table_name(table)?).await?.unwrap_or_default().attributes;
        Ok((serde_json::to_value(definition)?, attributes.into_iter().map(|attribute| attribute.column).collect()))
    }

    async fn compare_definitions(&self, _: &TableSpec, saved: &Value, current: &mut Value) -> Result<Option<String>> {
        Ok((saved != current).then(|| "the table's columns have changed".to_owned()))
    }

    /// The binlog has every change to a definition.
    async fn list_redefined_tables(&self, _: &str, _: &[LogTable]) -> Result<Vec<usize>> {
        Ok(Vec::new())
    }

    async fn begin_snapshot(&mut self, _: &str, table: &TableSpec) -> Result<LogPosition> {
        // Only MariaDB reports a snapshot's position. For MySQL, a lock keeps the table unchanged while both are taken.
        let mut lock_connection = None;
        if !self.is_mariadb {
            let lock_sql = format!("LOCK TABLES {} READ", MysqlDialect.quote_table_name(get_table_name(table)?));
            lock_connection.insert(self.config.connect().await?).query_drop(lock_sql).await.map_err(classify_error)?;
        }
        self.holds_snapshot = true;
        self.query_text_rows("START TRANSACTION WITH CONSISTENT SNAPSHOT").await?;
        let mut position = self.query_end_position().await?;
        if let Some(mut connection) = lock_connection {
            // This fails if the lock has been lost.
            connection.query_drop("UNLOCK TABLES").await.map_err(classify_error)?;
            connection.disconnect().await.map_err(classify_error)?;
        } else {
            let status = query_strings::<2>(self, "SHOW STATUS LIKE 'binlog_snapshot_%'").await?;
            let find_value =
                |suffix: &str| status.iter().find(|[name, _]| name.ends_with(suffix)).map_or("", |[_, value]| value);
            position = LogPosition::new(parse_offset(find_value("_file"), find_value("_position"))?, position.epoch);
        }
        // An XA transaction's rows are logged when it is prepared, which may have been before the snapshot.
        let counter = query_strings::<2>(self, "SHOW GLOBAL STATUS LIKE 'Com_xa_prepare'").await?;
        if counter.iter().any(|[_, prepared_count]| prepared_count != "0") {
            position.restart_offset = get_file_start(position.offset) + FIRST_EVENT_POSITION;
        }
        Ok(position)
    }

    async fn read_status(&self, _: &str, position: LogPosition) -> Result<LogStatus> {
        let end = self.query_end_position().await?;
        let files = query_strings::<2>(self, "SHOW BINARY LOGS").await?;
        let file_ends: Vec<_> = files.iter().map(|[name, size]| parse_offset(name, size)).collect::<Result<_>>()?;

        let count_bytes_after =
            |start: i64| file_ends.iter().map(|end| (end - start.max(get_file_start(*end))).max(0) as u64).sum();
        let time = query_strings::<1>(self, "SELECT floor(unix_timestamp(now(6)) * 1000000)").await?.concat().concat();
        Ok(LogStatus {
            start_offset: Ok(get_file_start(file_ends.first().copied().unwrap_or(end.offset))),
            end,
            lag_bytes: count_bytes_after(position.offset),
            retained_bytes: count_bytes_after(get_file_start(position.restart_offset)),
            time: time.parse().map_err(|_| Error::permanent(format!("the source returned \"{time}\" as its time")))?,
        })
    }

    /// Each server has its own binlog files.
    async fn find_epoch_end(&self, _: i32) -> Result<Option<i64>> {
        Ok(None)
    }

    /// Any number of readers may be open, and only one of them can commit each batch.
    async fn open_reader(
        &self,
        _: &str,
        tables: &[LogTable],
        start: LogPosition,
        _: u64,
    ) -> Result<Box<dyn LogReader>> {
        let epoch = self.query_end_position().await?.epoch;
        let decoders = tables.iter().map(rows::RowDecoder::new).collect::<Result<_>>()?;
        let mut connection = self.config.connect().await?;
        // MariaDB otherwise replaces its GTID events, which start its transactions.
        let settings = format!(
            "SET @mariadb_slave_capability = 4, @master_heartbeat_period = {HEARTBEAT_NANOSECONDS}, @source_heartbeat_period = {HEARTBEAT_NANOSECONDS}"
        );
        connection.query_drop(settings).await.map_err(classify_error)?;
        let (file_index, position) = split_offset(start.restart_offset);
        let file_name = self.format_file_name(file_index);
        // The server disconnects any replica that has the same id.
        let request =
            BinlogStreamRequest::new(fastrand::u32(1 << 31..)).with_filename(file_name.as_bytes()).with_pos(position);
        let stream = connection.get_binlog_stream(request).await.map_err(classify_error)?;
        let decoder = reader::EventDecoder::new(decoders, LogPosition::new(start.restart_offset, epoch));
        Ok(Box::new(reader::BinlogReader { stream, decoder }))
    }

    async fn filter_rows(&self, table: &LogTable, rows: &RecordBatch) -> Result<Vec<usize>> {
        let definition = TableDefinition::deserialize(&table.definition)?;
        let find_column = |name: &String| {
            let defined = definition.columns.iter().find(|column| column.name == *name);
            table
                .columns
                .iter()
                .find(|column| column.name == *name)
                .zip(defined)
                .expect("the reader has decoded the column")
        };
        let columns: Vec<_> = rows.schema_ref().fields().iter().map(|field| find_column(field.name())).collect();
        let selects = map_join(text::collect_rows(rows).into_iter().enumerate(), " UNION ALL ", |(index, row)| {
            let values = map_join(row.iter().zip(&columns), "", |(value, (column, defined))| {
                format!(
                    ", {} AS {}",
                    format_value(value.as_deref(), column, defined),
                    MysqlDialect.quote_identifier(&column.name)
                )
            });
            format!("SELECT {index} AS _tailrace_index{values}")
        });
        let alias = MysqlDialect.quote_identifier(&table.name.table);
        let filter = parenthesize(table.filter.as_deref().unwrap_or("true"));
        // The limit keeps MySQL from copying the filter into each branch, which it does with wrongly escaped literals.
        let query = format!("SELECT _tailrace_index FROM ({selects} LIMIT {}) {alias} WHERE {filter}", rows.num_rows());
        let indexes = query_strings::<1>(self, &query).await?;
        indexes
            .concat()
            .iter()
            .map(|index| index.parse().map_err(|_| Error::permanent(format!("\"{index}\" is not a row index"))))
            .collect()
    }

    async fn look_up_rows(&self, _: &LogTable, _: &RecordBatch, _: &[Column], _: &mut BatchHandler<'_>) -> Result<()> {
        unreachable!("the binlog reader delivers only whole rows")
    }
}
