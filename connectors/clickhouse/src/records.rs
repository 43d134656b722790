//! The ledger's `records` table. A record's key is its deduplication token, so only the first insert succeeds,
//! which implements create-if-absent.

use std::sync::atomic::Ordering;

use async_trait::async_trait;
use tailrace_journal::RecordStore;
use tailrace_model::{Code, Error, ErrorKind, Result, map_join};

use crate::encode::write_string;
use crate::http::ClickHouseClient;
use crate::quote::{quote_identifier, quote_literal};

const KEYS_PER_DELETE: usize = 1000;

impl ClickHouseClient {
    /// Returns no rows if the ledger does not exist, as before the first load.
    async fn query_records(&self, column: &str, condition: &str) -> Result<Vec<String>> {
        let query = format!("SELECT {column} FROM {} WHERE {condition}", self.quote_ledger_table("records"));
        match self.query_column(&query).await {
            Err(error) if matches!(error.code, Some(Code::UnknownTable | Code::UnknownDatabase)) => Ok(Vec::new()),
            result => result,
        }
    }

    /// Checks for existence first, because `CREATE DATABASE` needs a privilege that using the database does not.
    pub async fn create_database(&self, name: &str) -> Result<()> {
        if self.count_rows(&format!("system.databases WHERE name = {}", quote_literal(name))).await? == 0 {
            self.execute(&format!("CREATE DATABASE IF NOT EXISTS {}", quote_identifier(name))).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl RecordStore for ClickHouseClient {
    async fn initialize_storage(&self) -> Result<()> {
        if !self.is_initialized.load(Ordering::Relaxed) {
            self.create_database(&self.ledger_database).await?;
            self.execute(&format!(
                "CREATE TABLE IF NOT EXISTS {} (key String, text String CODEC(ZSTD), written_at DateTime64(6, 'UTC') DEFAULT now64(6)) \
                 ENGINE = MergeTree ORDER BY key SETTINGS non_replicated_deduplication_window = 10000, index_granularity = 64, \
                 fsync_after_insert = 1, fsync_part_directory = 1",
                self.quote_ledger_table("records")
            ))
            .await?;
            self.is_initialized.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    async fn create_record(&self, key: &str, text: &str) -> Result<String> {
        let mut row = Vec::new();
        [key, text].iter().for_each(|value| write_string(&mut row, value.as_bytes()));
        self.insert_rows(&format!("{} (key, text)", self.quote_ledger_table("records")), &row, key).await?;
        let cause = "a record of the ledger has been deleted, and the server discards its re-insertion as a duplicate";
        self.read_record(key).await?.ok_or_else(|| Error::new(ErrorKind::Conflict, cause))
    }

    /// The earliest record is authoritative: the server accepts a key again once it leaves the deduplication window.
    async fn read_record(&self, key: &str) -> Result<Option<String>> {
        let condition = format!("key = {} ORDER BY written_at LIMIT 1", quote_literal(key));
        Ok(self.query_records("text", &condition).await?.pop())
    }

    async fn list_record_keys(&self, prefix: &str) -> Result<Vec<String>> {
        self.query_records("DISTINCT key", &format!("startsWith(key, {})", quote_literal(&format!("{prefix}/")))).await
    }

    async fn delete_records(&self, keys: Vec<String>) -> Result<()> {
        let table = self.quote_ledger_table("records");
        for keys in keys.chunks(KEYS_PER_DELETE) {
            let key_list = map_join(keys, ", ", |key| quote_literal(key));
            self.execute(&format!("ALTER TABLE {table} DELETE WHERE key IN ({key_list})")).await?;
        }
        Ok(())
    }
}
