//! The ledger's tables, format version and creation.

use tailrace_connector_api::failpoint;
use tailrace_model::{Error, ErrorKind, Result, map_join, quote_literal};

use super::Ledger;
use crate::sink::catalog;

const FORMAT_VERSION: u32 = 1;

/// Each table's name, columns and distribution key.
const LEDGER_TABLES: [(&str, &str, &str); 8] = [
    ("format", "version integer NOT NULL", "version"),
    (
        "runs",
        "run_id text PRIMARY KEY, fingerprint text NOT NULL, started_at timestamptz NOT NULL DEFAULT clock_timestamp()",
        "run_id",
    ),
    (
        "ledger",
        "target text, n bigint, run_id text NOT NULL, memory text NOT NULL, recorded_at timestamptz NOT NULL DEFAULT clock_timestamp(), \
         outcome text, load_key text, run_started_at timestamptz, replaced text, job text, source text, mode text, \
         snapshot_at timestamptz, PRIMARY KEY (target, n)",
        "target",
    ),
    (
        "stages",
        "generation text PRIMARY KEY, target text NOT NULL, n bigint NOT NULL, load text NOT NULL, relation text NOT NULL, \
         created_at timestamptz NOT NULL DEFAULT clock_timestamp()",
        "generation",
    ),
    (
        "receipts",
        "generation text, split integer, receipt text NOT NULL, written_at timestamptz NOT NULL DEFAULT clock_timestamp(), \
         PRIMARY KEY (generation, split)",
        "generation",
    ),
    (
        "rejects",
        "target text NOT NULL, run_id text NOT NULL, source text NOT NULL, column_name text, reason text NOT NULL, \
         \"row\" json NOT NULL, rejected_at timestamptz NOT NULL DEFAULT clock_timestamp(), generation text NOT NULL, \
         \"partition\" integer, \"offset\" bigint",
        "generation",
    ),
    (
        "offsets",
        "chain text, n bigint, run_id text NOT NULL, marks text NOT NULL, recorded_at timestamptz NOT NULL DEFAULT clock_timestamp(), \
         PRIMARY KEY (chain, n)",
        "chain",
    ),
    (
        "deleted_keys",
        "key text, target text NOT NULL, topic_id text, \"partition\" integer, \"offset\" bigint, \"timestamp\" timestamptz, \
         PRIMARY KEY (key, topic_id, \"partition\", \"offset\")",
        "key",
    ),
];

const LOADS_VIEW_SELECT: &str = "SELECT target, run_id, job, source, mode, (outcome::json->>'rows')::bigint AS rows, \
    (outcome::json->>'rejected')::bigint AS rejected, (outcome::json->>'deleted')::bigint AS deleted, \
    outcome::json->>'load_path' AS load_path, run_started_at, snapshot_at, recorded_at AS published_at";

impl Ledger<'_> {
    /// Whether a ledger exists that this role may use. Fails if its version is not `FORMAT_VERSION`.
    pub async fn exists(&self) -> Result<bool> {
        let exists_query = format!(
            "SELECT 1 FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE nspname = {} AND relname = 'format' \
             AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')",
            quote_literal(&self.client.config.ledger_schema)
        );
        if !self.client.has_rows(&exists_query).await? {
            return Ok(false);
        }
        let version_query = format!("SELECT version FROM {}.format ORDER BY 1 DESC LIMIT 1", self.schema);
        match super::wait_until_visible(|| self.client.query_optional(&version_query)).await?.get_number("version")? {
            FORMAT_VERSION => Ok(true),
            stored_version => Err(Error::permanent(format!(
                "the ledger in the schema {} has format {stored_version}, and this Tailrace supports format {FORMAT_VERSION}; upgrade Tailrace",
                self.schema
            ))
            .with_connection(&self.client.config.name)),
        }
    }

    /// Returns the `GRANT` statements that this role needs on a ledger that another role created. A missing `DELETE`
    /// alone does not block a load, since only cleanup needs it.
    pub async fn list_missing_grants(&self) -> Result<Vec<String>> {
        let query = format!(
            "SELECT format('GRANT SELECT, INSERT, DELETE ON %s TO %I;', string_agg(format('%I.%I', nspname, relname), ', ' ORDER BY relname), current_user) \
             FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE nspname = {} AND relname IN ({}) \
             AND NOT (has_table_privilege(c.oid, 'SELECT') AND has_table_privilege(c.oid, 'INSERT')) HAVING count(*) > 0",
            quote_literal(&self.client.config.ledger_schema),
            map_join(LEDGER_TABLES, ", ", |(name, ..)| quote_literal(name))
        );
        self.client.query_column(&query).await
    }

    pub(super) async fn create_tables(&self) -> Result<()> {
        let schema = &self.schema;
        let create_tables_sql = map_join(LEDGER_TABLES, "", |(name, columns, distribution_key)| {
            let layout = format!(" WITH (appendonly = false) DISTRIBUTED BY ({distribution_key})");
            format!("CREATE TABLE {schema}.{name} ({columns}){};", self.client.filter_greenplum_sql(&layout))
        });
        let create_future = async {
            catalog::create_schema(self.client, &self.client.config.ledger_schema).await?;
            failpoint::reach("setup.before_commit").await?;
            let sql = format!(
                "{create_tables_sql}CREATE VIEW {schema}.loads AS {LOADS_VIEW_SELECT} FROM {schema}.ledger WHERE outcome IS NOT NULL;\
                 INSERT INTO {schema}.format VALUES ({FORMAT_VERSION})"
            );
            self.client.run_transaction(&sql).await
        };
        match create_future.await {
            Ok(_) => failpoint::reach("setup.after_commit").await,
            // Another connection created the ledger concurrently.
            Err(_) if self.exists().await? => Ok(()),
            Err(error) if error.kind == ErrorKind::Permanent => Err(Error::permanent(format!(
                "cannot set up the ledger in the schema {schema}: {error}. Grant the role USAGE and CREATE on that schema, or name one of its own with `ledger_schema`"
            ))
            .with_connection(&self.client.config.name)),
            Err(error) => Err(error),
        }
    }
}
