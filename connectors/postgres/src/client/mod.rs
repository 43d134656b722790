//! One connection, with the settings that make its text canonical.
//!
//! Settings and prepared statements never outlive a transaction, so that PgBouncer's transaction mode works.

mod config;
mod errors;
mod libpq;
mod tls;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use encoding_rs::Encoding;
use futures::{SinkExt, Stream, TryStreamExt};
use tailrace_codec::text;
use tailrace_config::Connection;
use tailrace_connector_api::RowBatchStream;
use tailrace_model::{Column, Error, ErrorKind, Result, map_join, quote_literal};
use tokio::sync::OnceCell;
use tokio::task::JoinHandle;
use tokio_postgres::{SimpleQueryMessage, SimpleQueryRow};

use crate::greenplum::resources::ResourceSettings;
use crate::greenplum::{ClusterInfo, build_reader_settings_sql};

pub use config::ClientConfig;
pub use errors::{classify_error, classify_sqlstate, is_data_error, strip_segment_suffix};

/// A waiting lock request blocks later requests, so each wait is short and the scheduler retries.
const LOCK_TIMEOUT: &str = "2s";

pub const READ_COMMITTED: &str = "ISOLATION LEVEL READ COMMITTED";

/// Each setting's name, its value, and the first server version that has it.
const PINNED_SETTINGS: [(&str, &str, u32); 14] = [
    // With the year first, an ambiguous date such as 01.02.2024 is an error instead of a guess.
    ("DateStyle", "ISO, YMD", 0),
    ("IntervalStyle", "postgres", 0),
    ("TimeZone", "UTC", 0),
    ("extra_float_digits", "3", 0),
    ("bytea_output", "hex", 0),
    ("lc_monetary", "C", 0),
    ("xmloption", "content", 0),
    ("array_nulls", "on", 0),
    ("statement_timeout", "0", 0),
    ("lock_timeout", LOCK_TIMEOUT, 0),
    ("row_security", "off", 90500),
    ("idle_in_transaction_session_timeout", "0", 90600),
    ("jit", "off", 110000),
    ("transaction_timeout", "0", 170000),
];

/// The last word of a session's `application_name`.
#[derive(Clone, Copy, PartialEq)]
pub enum SessionRole {
    Read,
    Write,
}

/// The result of a statement, with the driver's unclassified error.
pub type ServerResult<T> = Result<T, tokio_postgres::Error>;

/// A result row, as text.
pub struct TextRow(SimpleQueryRow);

impl TextRow {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)
    }

    pub fn get_text(&self, name: &str) -> String {
        self.get(name).unwrap_or_default().to_owned()
    }

    pub fn get_bool(&self, name: &str) -> bool {
        self.get(name) == Some("t")
    }

    /// Returns zero for NULL.
    pub fn get_number<T: FromStr + Default>(&self, name: &str) -> Result<T> {
        let Some(text) = self.get(name) else { return Ok(T::default()) };
        text.parse()
            .map_err(|_| Error::permanent(format!("the server returned \"{text}\" for {name}, which must be a number")))
    }

    pub fn get_json<T: serde::de::DeserializeOwned>(&self, name: &str) -> Result<T> {
        Ok(serde_json::from_str(self.get(name).unwrap_or("null"))?)
    }

    pub fn iter_cells(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.0.columns().iter().enumerate().map(|(index, column)| (column.name(), self.0.get(index)))
    }
}

#[derive(Clone)]
pub struct ServerIdentity {
    /// Identifies the cluster and the database. It does not change on failover.
    pub database_id: String,
    /// `database_id` followed by the server's address.
    pub server_id: String,
    pub is_standby: bool,
}

pub struct Client {
    pub inner: Arc<tokio_postgres::Client>,
    pub config: ClientConfig,
    /// As in `server_version_num`.
    pub server_version: u32,
    pub is_greenplum: bool,
    /// Whether the database can store any character.
    pub is_unicode: bool,
    /// As in `server_encoding`.
    pub encoding: String,
    /// Servers before PostgreSQL 10 can be built to store timestamps as floats.
    pub has_integer_datetimes: bool,
    /// `tailrace ID read` or `tailrace ID write`.
    pub application_name: String,
    pub resources: ResourceSettings,
    /// The transaction's `lock_timeout`, which also limits a wait in a resource queue.
    pub lock_timeout: String,
    /// Whether the session has a `statement_timeout` outside Tailrace's transactions.
    has_statement_timeout: bool,
    /// See [`build_reader_settings_sql`].
    reader_settings_sql: String,
    pinned_settings_sql: String,
    pub(crate) cluster_info: OnceCell<ClusterInfo>,
    identity: OnceCell<ServerIdentity>,
    driver_task: JoinHandle<()>,
}

impl Client {
    pub async fn connect(connection: &Connection, id: &str, role: SessionRole) -> Result<Self> {
        let application_name = format!("tailrace {id} {}", if role == SessionRole::Read { "read" } else { "write" });
        let connect_future = async {
            let config = ClientConfig::new(connection, &application_name)?;
            let (inner, driver_task) = config.connect().await?;
            let mut client = Self {
                inner: Arc::new(inner),
                config,
                server_version: 0,
                is_greenplum: false,
                is_unicode: false,
                has_integer_datetimes: false,
                application_name,
                encoding: String::new(),
                resources: ResourceSettings::default(),
                lock_timeout: LOCK_TIMEOUT.to_owned(),
                has_statement_timeout: false,
                reader_settings_sql: String::new(),
                pinned_settings_sql: String::new(),
                cluster_info: OnceCell::new(),
                identity: OnceCell::new(),
                driver_task,
            };
            client.initialize_session().await?;
            Ok(client)
        };
        connect_future.await.map_err(|error: Error| error.with_connection_context(&connection.name))
    }

    async fn initialize_session(&mut self) -> Result<()> {
        let common_settings = PINNED_SETTINGS.iter().filter(|(.., min_version)| *min_version == 0);
        let settings = map_join(common_settings, ", ", |(name, ..)| format!("current_setting('{name}') AS \"{name}\""));
        let sql = format!(
            "SELECT current_setting('server_version_num') AS version, to_regclass('pg_catalog.gp_segment_configuration') AS segments, \
             current_setting('standard_conforming_strings') = 'on' AS standard_strings, \
             current_setting('server_encoding') AS encoding, \
             current_setting('integer_datetimes') = 'on' AS integer_times, {settings}"
        );
        let server_row = self.query_one(&sql).await?;
        self.server_version = server_row.get_number("version")?;
        self.is_greenplum = server_row.get("segments").is_some();
        self.encoding = server_row.get_text("encoding");
        self.is_unicode = self.encoding == "UTF8";
        self.has_integer_datetimes = server_row.get_bool("integer_times");
        self.has_statement_timeout = server_row.get("statement_timeout") != Some("0");
        if self.is_greenplum {
            self.resources = ResourceSettings::read(self).await?;
        }
        if self.has_queue() {
            self.lock_timeout =
                format!("{}ms", self.config.settings.get_limits().lock_wait.as_millis().clamp(2000, i32::MAX as u128));
            // Statements outside a transaction wait in the queue too.
            self.execute_batch(&format!("SET lock_timeout = '{}'", self.lock_timeout)).await?;
        }
        let locale = server_row.get("lc_monetary").unwrap_or_default();
        let has_dollar_locale = matches!(locale.split('.').next(), Some("C" | "POSIX" | "en_US"));
        if self.is_greenplum_6() && (self.resources.has_read_timeout || !has_dollar_locale) {
            self.reader_settings_sql = build_reader_settings_sql();
        }
        if !server_row.get_bool("standard_strings") {
            // The server parses a whole batch before it runs any of it, so this cannot be set per transaction.
            self.execute_batch("SET standard_conforming_strings = on").await?;
        }
        // Greenplum dispatches each SET to every segment, so settings that already have the value are omitted there.
        let required_settings = PINNED_SETTINGS.iter().filter_map(|&(name, value, min_version)| {
            let value = if name == "lock_timeout" { &self.lock_timeout } else { value };
            let is_set = self.is_greenplum && min_version == 0 && server_row.get(name) == Some(value);
            (min_version <= self.server_version && !is_set).then_some((name, value))
        });
        let read_timeout = self.resources.has_read_timeout.then_some(("readable_external_table_timeout", "0"));
        let settings = required_settings.chain(read_timeout);
        self.pinned_settings_sql = map_join(settings, "", |(name, value)| format!("SET LOCAL {name} = '{value}';"));
        Ok(())
    }

    pub async fn get_identity(&self) -> Result<&ServerIdentity> {
        let query_identity_row = async |cluster_id_sql: &str| {
            let sql = format!(
                "SELECT {cluster_id_sql} || '/' || current_database() AS database, \
                 inet_server_addr() || ':' || inet_server_port() AS address, pg_is_in_recovery() AS standby"
            );
            self.query_one(&sql).await
        };
        let query_identity = async || {
            // Servers before 9.6, and some hosted servers, do not expose their system identifier.
            let control_query = "(SELECT system_identifier FROM pg_control_system())";
            let cluster_id_sql = if self.server_version >= 90600 { control_query } else { "''" };
            let row = match query_identity_row(cluster_id_sql).await {
                Err(error) if error.kind == ErrorKind::Permanent => query_identity_row("''").await?,
                row => row?,
            };
            let database_id = row.get_text("database");
            let server_id = format!("{database_id} at {}", row.get_text("address"));
            Ok(ServerIdentity { database_id, server_id, is_standby: row.get_bool("standby") })
        };
        self.identity.get_or_try_init(query_identity).await
    }

    /// This machine's address on the route to the server.
    pub async fn resolve_local_address(&self) -> IpAddr {
        let find_address = async {
            let server_addresses = tokio::net::lookup_host(self.config.first_tcp_host()?).await.ok()?;
            let address = server_addresses.min_by_key(|address| address.is_ipv6())?;
            let any_address: IpAddr =
                if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
            // Connecting a UDP socket selects the route and sends nothing.
            let socket = std::net::UdpSocket::bind((any_address, 0)).ok()?;
            socket.connect(address).ok()?;
            Some(socket.local_addr().ok()?.ip())
        };
        find_address.await.unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    /// Returns the statements that start a transaction with the pinned settings.
    pub fn build_begin_sql(&self, characteristics: &str) -> String {
        format!("{}BEGIN {characteristics};{}", self.reader_settings_sql, self.pinned_settings_sql)
    }

    /// Returns the statements that pin the settings for a whole session, which a replication connection can have.
    pub fn build_session_settings_sql(&self) -> String {
        self.pinned_settings_sql.replace("SET LOCAL ", "SET ")
    }

    /// Like [`Self::build_begin_sql`], for a transaction that reads and writes no column values. On Greenplum, each
    /// setting costs a round trip to the segments.
    pub fn build_minimal_begin_sql(&self) -> String {
        match self.is_greenplum_6() && !self.has_statement_timeout {
            true => format!("BEGIN {READ_COMMITTED};SET LOCAL lock_timeout = '{}';", self.lock_timeout),
            false => self.build_begin_sql(READ_COMMITTED),
        }
    }

    /// Wraps `statement` so that it runs with `lock_timeout` set to `timeout`, and then restores the setting.
    pub fn with_lock_timeout(&self, timeout: &str, statement: &str) -> String {
        format!("SET LOCAL lock_timeout = '{timeout}';{statement};SET LOCAL lock_timeout = '{}'", self.lock_timeout)
    }

    /// Makes `statement`, which locks a table without entering a resource queue, use `LOCK_TIMEOUT` for every role.
    pub fn with_short_lock_timeout(&self, statement: &str) -> String {
        if self.has_queue() { self.with_lock_timeout(LOCK_TIMEOUT, statement) } else { statement.to_owned() }
    }

    /// Runs the statements in `sql` in one round trip, and returns the rows of all of them.
    pub async fn try_query(&self, mut sql: &str) -> ServerResult<Vec<TextRow>> {
        tracing::trace!(sql);
        // The `statement_timeout` timer starts with each round trip, so the setting must be disabled in an earlier one.
        if self.has_statement_timeout
            && !self.pinned_settings_sql.is_empty()
            && let Some(start) = sql.find(&self.pinned_settings_sql)
        {
            let (begin, rest) = sql.split_at(start + self.pinned_settings_sql.len());
            self.inner.batch_execute(begin).await?;
            sql = rest;
        }
        let rows = self.inner.simple_query(sql).await?.into_iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(TextRow(row)),
            _ => None,
        });
        Ok(rows.collect())
    }

    pub async fn query(&self, sql: &str) -> Result<Vec<TextRow>> {
        self.try_query(sql).await.map_err(|error| self.add_queue_context(classify_error(error)))
    }

    pub async fn query_optional(&self, sql: &str) -> Result<Option<TextRow>> {
        Ok(self.query(sql).await?.pop())
    }

    pub async fn query_one(&self, sql: &str) -> Result<TextRow> {
        self.query_optional(sql).await?.ok_or_else(|| Error::permanent("the query returned no rows; expected one"))
    }

    pub async fn has_rows(&self, sql: &str) -> Result<bool> {
        Ok(!self.query(sql).await?.is_empty())
    }

    pub async fn count_rows(&self, from_clause: &str) -> Result<u64> {
        self.query_one(&format!("SELECT count(*) FROM {from_clause}")).await?.get_number("count")
    }

    /// The first column of each row, without NULLs.
    pub async fn query_column(&self, sql: &str) -> Result<Vec<String>> {
        Ok(self.query(sql).await?.iter().filter_map(|row| row.0.get(0).map(str::to_owned)).collect())
    }

    pub async fn execute_batch(&self, sql: &str) -> Result<()> {
        if sql.is_empty() { Ok(()) } else { self.query(sql).await.map(drop) }
    }

    /// Runs one statement, and returns the number of rows that it changed.
    pub async fn execute(&self, statement: &str) -> Result<u64> {
        self.inner.execute_typed(statement, &[]).await.map_err(|error| self.add_queue_context(classify_error(error)))
    }

    /// Streams the rows of `relation`, which is a table name or a query in parentheses.
    pub async fn copy_out(&self, relation: &str, columns: &[Column], context: &'static str) -> Result<RowBatchStream> {
        let convert_error = move |error| classify_error(error).context(context);
        let rows = self.inner.copy_out(&format!("COPY {relation} TO STDOUT")).await.map_err(convert_error)?;
        Ok(text::CopyTextDecoder::new(text::build_schema(columns)).decode_stream(rows.map_err(convert_error)))
    }

    /// Like [`Self::copy_out`], for an SQL_ASCII database whose bytes are in `encoding`.
    pub async fn copy_out_decoded(
        &self,
        relation: &str,
        columns: &[Column],
        encoding: &'static Encoding,
    ) -> Result<RowBatchStream> {
        let convert_error = |error| classify_error(error).context("reading the source");
        let statement = format!("COPY {relation} TO STDOUT (ENCODING 'SQL_ASCII')");
        let rows = self.inner.copy_out(&statement).await.map_err(convert_error)?;
        let reason = format!("the source has text that is not valid {}; check `encoding`", encoding.name());
        // Each message is a complete row, so no character is split between messages.
        let decoded_rows = rows.map_err(convert_error).and_then(move |row| {
            let text = encoding.decode_without_bom_handling_and_without_replacement(&row);
            let bytes = text.map(|text| Bytes::from(text.into_owned()));
            std::future::ready(bytes.ok_or_else(|| Error::permanent(reason.clone())))
        });
        Ok(text::CopyTextDecoder::new(text::build_schema(columns)).decode_stream(decoded_rows))
    }

    /// Runs `sql`, a `COPY ... FROM STDIN`.
    pub async fn copy_in(&self, sql: &str, chunks: impl Stream<Item = Result<Bytes>>) -> Result<ServerResult<u64>> {
        let mut sink = std::pin::pin!(self.inner.copy_in(sql).await.map_err(classify_error)?);
        let mut chunks = std::pin::pin!(chunks);
        while let Some(chunk) = chunks.try_next().await? {
            sink.send(chunk).await.map_err(classify_error)?;
        }
        Ok(sink.finish().await)
    }

    /// Returns `result`, after rolling back the transaction if it is an error.
    pub async fn rollback_on_error<T>(&self, result: Result<T>) -> Result<T> {
        if result.is_err() {
            // If this fails too, the connection is broken and the server has rolled back.
            let _ = self.execute_batch("ROLLBACK").await;
        }
        result
    }

    /// Runs `sql` as a complete transaction in one round trip, so that a paused worker cannot hold its locks.
    pub async fn run_transaction(&self, sql: &str) -> Result<Vec<TextRow>> {
        self.rollback_on_error(self.query(&format!("{}{sql};COMMIT", self.build_begin_sql(READ_COMMITTED))).await).await
    }

    /// A server error means that the commit failed. Without a response, the outcome is unknown.
    pub async fn commit(&self) -> Result<()> {
        self.execute_batch("COMMIT").await.map_err(|error| match error.kind {
            ErrorKind::Transient => error.with_kind(ErrorKind::InDoubt).context("the response to COMMIT was lost"),
            _ => error,
        })
    }

    pub async fn terminate_sessions(&self, ids: &[String]) -> Result<()> {
        self.execute_batch(&format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = session_user AND pid <> pg_backend_pid() \
             AND application_name LIKE ANY (ARRAY[{}])",
            map_join(ids, ", ", |id| quote_literal(&format!("tailrace {id}%")))
        ))
        .await
    }

    pub async fn close(self) {
        let Self { inner, config, mut driver_task, .. } = self;
        let cancel_token = inner.cancel_token();
        drop(inner);
        // An idle connection closes immediately. A busy server would not detect the closed socket until its next write.
        if tokio::time::timeout(Duration::from_millis(100), &mut driver_task).await.is_err() {
            let _ = tokio::time::timeout(Duration::from_secs(2), cancel_token.cancel_query(config.tls)).await;
            driver_task.abort();
        }
    }
}
