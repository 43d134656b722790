//! MySQL and MariaDB as a source.

mod binlog;
mod catalog;
mod config;
mod dialect;
mod errors;
mod transactions;
mod types;
mod values;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use config::MysqlConfig;
use dialect::{MysqlDialect, escape_for_driver};
use errors::classify_error;
use mysql_async::Conn;
use mysql_async::prelude::Queryable;
use tailrace_codec::value::TimestampValue;
use tailrace_config::Connection;
use tailrace_connector_api::{Connector, LogSource, RowBatchStream, Session, Source, TaskMeter, produce_batches};
use tailrace_model::{Collation, Column, Error, ListedTable, Result, TableName, map_join, quote_literal};
use tailrace_sql_source::{Attribute, Dialect, OpenTransactions, RelationMetadata, SqlEngine, SqlSource};
use tokio::sync::{Mutex, OwnedMutexGuard};
use transactions::TransactionMonitor;

/// The URL schemes that this connector opens.
pub const SCHEMES: [&str; 4] = ["mysql", "mariadb", "jdbc:mysql", "jdbc:mariadb"];
/// File times come from a coarser clock than `NOW(6)`.
const CLOCK_TOLERANCE_MICROSECONDS: u64 = 20_000;

#[derive(Default)]
pub struct MysqlConnector {
    transaction_monitor: Arc<TransactionMonitor>,
}

#[async_trait]
impl Connector for MysqlConnector {
    async fn connect_source(&self, connection: &Connection, id: &str) -> Result<Box<dyn Source>> {
        let client = MysqlClient::connect(connection, id, self.transaction_monitor.clone()).await;
        Ok(Box::new(SqlSource(Box::new(client.map_err(|error| error.with_connection_context(&connection.name))?))))
    }
}

struct MysqlClient {
    connection: Arc<Mutex<ConnectionState>>,
    config: MysqlConfig,
    /// A comment prepended to each query, so that the query can be found in the process list and killed.
    query_label: String,
    server: String,
    database: Option<String>,
    is_mariadb: bool,
    version: (u16, u16, u16),
    /// The name of the binlog's files, without their index.
    binlog_base_name: OnceLock<String>,
    holds_snapshot: bool,
    transaction_monitor: Arc<TransactionMonitor>,
}

struct ConnectionState {
    conn: Conn,
    /// False during a call, and so also after a call that lost the connection or was cancelled.
    is_ready: bool,
}

impl ConnectionState {
    /// Classifies `result` and updates `is_ready`. The connection remains usable after a permanent error.
    fn finish_call<T>(&mut self, result: mysql_async::Result<T>) -> Result<T> {
        let result = result.map_err(classify_error);
        self.is_ready = result.as_ref().err().is_none_or(|error| error.kind == tailrace_model::ErrorKind::Permanent);
        result
    }
}

impl MysqlClient {
    async fn connect(connection: &Connection, id: &str, transaction_monitor: Arc<TransactionMonitor>) -> Result<Self> {
        let config = MysqlConfig::new(connection)?;
        let mut conn = config.connect().await?;
        let identity =
            conn.query_first("SELECT concat(@@hostname, ':', @@port), database(), @@version LIKE '%MariaDB%'").await;
        let version = conn.server_version();
        let (server, database, is_mariadb) = identity.map_err(classify_error)?.unwrap_or_default();
        let connection = Arc::new(Mutex::new(ConnectionState { conn, is_ready: true }));
        let query_label = format!("/* tailrace {id} */ ");
        Ok(Self {
            connection,
            config,
            query_label,
            server,
            database,
            is_mariadb,
            version,
            binlog_base_name: OnceLock::new(),
            holds_snapshot: false,
            transaction_monitor,
        })
    }

    async fn acquire_connection(&self) -> Result<OwnedMutexGuard<ConnectionState>> {
        let mut state = self.connection.clone().lock_owned().await;
        let was_ready = std::mem::replace(&mut state.is_ready, false);
        was_ready.then_some(state).ok_or_else(|| Error::transient("the connection broke"))
    }

    /// Runs `query` and returns its values as text. For catalog queries, whose values need no exact conversion.
    async fn query_text_rows(&self, query: &str) -> Result<Vec<Vec<Option<String>>>> {
        let mut state = self.acquire_connection().await?;
        let rows = state.conn.query::<mysql_async::Row, _>(query).await;
        let to_text = |value| mysql_async::from_value_opt::<Option<String>>(value).ok().flatten();
        Ok(state.finish_call(rows)?.into_iter().map(|row| row.unwrap().into_iter().map(to_text).collect()).collect())
    }
}

#[async_trait]
impl Session for MysqlClient {
    fn is_broken(&self) -> bool {
        !self.connection.try_lock().is_ok_and(|state| state.is_ready)
    }

    async fn evict_sessions(&mut self, ids: &[String]) -> Result<()> {
        let labels = map_join(ids, " OR ", |id| format!("info LIKE {}", quote_literal(&format!("/* tailrace {id}%"))));
        let query = format!("SELECT id FROM information_schema.processlist WHERE {labels}");
        for id in self.query_text_rows(&query).await?.concat() {
            // The session may have ended already, or belong to another user.
            let _ = self.query_text_rows(&format!("KILL {}", id.unwrap_or_default())).await;
        }
        Ok(())
    }

    async fn close(self: Box<Self>) {
        let Some(state) = Arc::into_inner(self.connection) else { return };
        let ConnectionState { conn, is_ready } = state.into_inner();
        if is_ready {
            let _ = conn.disconnect().await;
        } else if let Ok(mut kill_connection) = self.config.connect().await {
            // The driver would otherwise read the remaining rows before closing the connection.
            let _ = kill_connection.query_drop(format!("KILL {}", conn.id())).await;
            let _ = kill_connection.disconnect().await;
        }
    }
}

#[async_trait]
impl SqlEngine for MysqlClient {
    fn dialect(&self) -> Arc<dyn Dialect> {
        Arc::new(MysqlDialect)
    }

    fn server_id(&self) -> String {
        format!("{} at {}", self.database_name(), self.server)
    }

    fn database_name(&self) -> String {
        self.database.clone().unwrap_or_default()
    }

    async fn list_tables(&mut self) -> Result<Vec<ListedTable>> {
        let query = "SELECT table_schema, table_name, table_type FROM information_schema.tables \
            WHERE table_schema NOT IN ('information_schema', 'performance_schema', 'mysql', 'sys') ORDER BY 1, 2";
        let build_entry = |[schema, table, table_type]: [String; 3]| ListedTable {
            in_search_path: self.database.as_ref() == Some(&schema),
            stores_rows: matches!(table_type.as_str(), "BASE TABLE" | "SYSTEM VERSIONED"),
            name: TableName::new(schema, table),
        };
        Ok(catalog::query_strings(self, query).await?.into_iter().map(build_entry).collect())
    }

    async fn read_table_metadata(&mut self, name: &TableName) -> Result<Option<RelationMetadata>> {
        catalog::describe_table(self, name).await
    }

    async fn describe_query(&mut self, query: &str) -> Result<Vec<Attribute>> {
        let query = escape_for_driver(query)?;
        let mut state = self.acquire_connection().await?;
        let statement = state.conn.prep(query).await;
        Ok(state.finish_call(statement)?.columns().iter().map(types::build_attribute).collect())
    }

    async fn stream_query(&mut self, sql: &str, columns: &[Column], meter: &Arc<TaskMeter>) -> Result<RowBatchStream> {
        let query = self.query_label.clone() + &escape_for_driver(sql)?;
        let mut state = self.acquire_connection().await?;
        let mut batch_builder = values::MysqlBatchBuilder::new(columns);
        let meter = meter.clone();
        Ok(produce_batches(async move |mut sender| {
            let read = async {
                // Only prepared statements use the binary protocol, and the text protocol rounds a FLOAT.
                let mut result = state.conn.exec_iter(query, ()).await?;
                while let Some(row) = result.next().await? {
                    match batch_builder.add_row(&row).transpose() {
                        None => {}
                        Some(Ok(row_batch)) => sender.send(row_batch).await,
                        Some(Err(error)) => return Ok(Some(error)),
                    }
                }
                Ok(None)
            };
            match read.await {
                Ok(Some(error)) => return Err(error),
                read => state.finish_call(read)?,
            };
            sender.send(batch_builder.finish()?).await;
            meter.add_notes(batch_builder.list_notes());
            Ok(())
        }))
    }

    async fn list_open_transactions(&mut self) -> Result<OpenTransactions> {
        self.transaction_monitor.list_open_transactions(self).await
    }

    async fn read_current_time(&mut self) -> Result<TimestampValue> {
        let now = self.query_text_rows("SELECT NOW(6)").await?.concat().pop().flatten();
        let now = now.as_deref().and_then(TimestampValue::parse);
        now.ok_or_else(|| Error::permanent("the server returned no valid timestamp for NOW(6)"))
    }

    fn get_open_transactions_requirement(&self) -> Option<&'static str> {
        Some("the PROCESS privilege, on a server that is no replica")
    }

    async fn read_collation(&mut self, table: &TableName, column: &str) -> Result<Option<Collation>> {
        catalog::read_collation(self, table, column).await
    }

    /// Waits until one second after a table's creation time. Creation times have one-second resolution, so a table
    /// replaced within that second would look unchanged.
    async fn wait_for_stable_definition(&mut self, metadata: &RelationMetadata) -> Result<()> {
        let RelationMetadata { is_view: false, definition: created_at, .. } = metadata else { return Ok(()) };
        let query = format!("SELECT 1000000 - timestampdiff(MICROSECOND, {}, NOW(6))", quote_literal(created_at));
        let remaining = catalog::query_strings::<1>(self, &query).await?.concat().concat();
        if let Ok(microseconds @ ..=1_000_000) = remaining.parse() {
            tokio::time::sleep(Duration::from_micros(microseconds + CLOCK_TOLERANCE_MICROSECONDS)).await;
        }
        Ok(())
    }

    async fn list_missing_grants(&mut self, table: &TableName) -> Result<Vec<String>> {
        if !catalog::check_readable(self, table).await.is_err_and(|error| errors::is_missing_grant(&error)) {
            return Ok(Vec::new());
        }
        let account = catalog::query_account(self).await?;
        Ok(vec![format!("GRANT SELECT ON {} TO {account};", MysqlDialect.quote_table_name(table))])
    }

    fn as_log_source(&mut self) -> Result<&mut dyn LogSource> {
        Ok(self)
    }

    fn holds_snapshot(&self) -> bool {
        self.holds_snapshot
    }

    async fn release_snapshot(&mut self) -> Result<()> {
        if std::mem::take(&mut self.holds_snapshot) { self.query_text_rows("ROLLBACK").await.map(drop) } else { Ok(()) }
    }
}
