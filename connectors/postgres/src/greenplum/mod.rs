//! What Greenplum and Cloudberry add to PostgreSQL: segments, storage options and resource queues.

pub mod doubles;
pub mod layout;
mod load_path;
pub mod push;
pub mod resources;
pub mod segments;

use tailrace_model::{Result, map_join};

use crate::client::Client;

pub use load_path::LoadProfile;

/// Greenplum 6 keeps this many idle reader processes for a session on each segment.
const CACHED_READER_COUNT: usize = 4;

/// Greenplum 6 does not propagate these settings to the reader processes that a statement with a motion uses, and `SET
/// LOCAL` does not persist in them. Each `UNION ALL` branch starts one reader process and applies the settings in it.
pub fn build_reader_settings_sql() -> String {
    let branch = "SELECT 1 FROM gp_dist_random('gp_id') GROUP BY set_config('lc_monetary', 'C', false) || \
                  set_config('readable_external_table_timeout', '0', false) HAVING count(*) < 0";
    format!("BEGIN;{};COMMIT;", [branch; CACHED_READER_COUNT].join(" UNION ALL "))
}

pub struct ClusterInfo {
    pub segment_count: u32,
    /// The current role, quoted.
    pub quoted_role: String,
    pub may_create_external_tables: bool,
    pub may_create_writable_tables: bool,
    /// Whether the database has `CREATE EXTENSION tailrace`.
    pub has_extension: bool,
    /// Whether `array_nulls` is on for the segments. Greenplum does not propagate a session's value to them.
    pub reads_null_elements: bool,
    /// The maximum number of segments that read an external table.
    pub max_external_readers: u32,
    /// The interconnect's receive and send queue depths, in packets per pair of segments.
    pub queue_depths: [u32; 2],
}

impl Client {
    pub fn is_greenplum_6(&self) -> bool {
        self.is_greenplum && self.server_version < 120_000
    }

    /// Returns `sql` on Greenplum, and an empty string on PostgreSQL.
    pub fn filter_greenplum_sql<'a>(&self, sql: &'a str) -> &'a str {
        if self.is_greenplum { sql } else { "" }
    }

    /// Returns an empty string on PostgreSQL, since only Greenplum's `DELETE` locks the whole table.
    pub fn build_nowait_lock_sql(&self, tables: &str) -> String {
        if self.is_greenplum { format!("LOCK TABLE {tables} IN EXCLUSIVE MODE NOWAIT;") } else { String::new() }
    }

    /// Returns SQL to run before catalog or ledger lookups. Greenplum 6 would otherwise scan thousands of rows, and ORCA
    /// would take longer to plan them than they take to run.
    pub fn build_lookup_settings_sql(&self) -> String {
        map_join(self.list_lookup_settings(), "", |name| format!("SET LOCAL {name} = off;"))
    }

    /// Returns SQL that reverts [`Self::build_lookup_settings_sql`], for a transaction that then accesses other tables.
    pub fn build_lookup_reset_sql(&self) -> String {
        map_join(self.list_lookup_settings(), "", |name| format!(";SET LOCAL {name} TO DEFAULT"))
    }

    /// Like [`Self::build_lookup_settings_sql`], for a lookup that needs no help to choose an index.
    pub fn get_disable_orca_sql(&self) -> &str {
        if self.resources.uses_orca { "SET LOCAL optimizer = off;" } else { "" }
    }

    fn list_lookup_settings(&self) -> impl Iterator<Item = &str> {
        self.is_greenplum_6()
            .then_some("enable_seqscan")
            .into_iter()
            .chain(self.resources.uses_orca.then_some("optimizer"))
    }

    pub async fn get_cluster_info(&self) -> Result<&ClusterInfo> {
        let query_info = async || {
            let sql = "SELECT (SELECT count(*) FROM gp_segment_configuration WHERE role = 'p' AND content >= 0) AS segments, \
                quote_ident(rolname) AS role, rolsuper OR rolcreaterextgpfd AS allowed, rolsuper OR rolcreatewextgpfd AS writes, \
                (SELECT reset_val = 'on' FROM pg_settings WHERE name = 'array_nulls') AS array_nulls, \
                EXISTS (SELECT 1 FROM pg_extension WHERE extname = 'tailrace') AS has_extension, \
                current_setting('gp_external_max_segs') AS max_readers, \
                current_setting('gp_interconnect_queue_depth') AS receiving, \
                current_setting('gp_interconnect_snd_queue_depth') AS sending FROM pg_roles WHERE rolname = current_user";
            let row = self.query_one(sql).await?;
            Ok(ClusterInfo {
                segment_count: row.get_number("segments")?,
                quoted_role: row.get_text("role"),
                may_create_external_tables: row.get_bool("allowed"),
                may_create_writable_tables: row.get_bool("writes"),
                has_extension: row.get_bool("has_extension"),
                reads_null_elements: row.get_bool("array_nulls"),
                max_external_readers: row.get_number("max_readers")?,
                queue_depths: [row.get_number("receiving")?, row.get_number("sending")?],
            })
        };
        self.cluster_info.get_or_try_init(query_info).await
    }
}
