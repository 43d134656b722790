//! The catalog state that a table's capture depends on. The log has no DDL, so each batch compares this instead.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tailrace_model::{Result, SelectList, TableName, TableSpec, map_join, quote_literal};
use tailrace_sql_source::capture::{get_table_name, is_column_captured};

use crate::client::Client;

/// Stored in a [`tailrace_model::CaptureCheckpoint`], so it is part of the ledger format.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct TableDefinition {
    pub oid: u32,
    is_partitioned: bool,
    /// Changes if the publication is altered, or the table leaves it for a while. `None` if it is not in it.
    membership: Option<String>,
    /// The data file of the table or of each of its partitions, by oid.
    file_ids: BTreeMap<u32, u32>,
    /// The version of each partition's row in `pg_inherits`, which changes when it is detached and attached again.
    pub attachments: BTreeMap<u32, String>,
    /// The highest column number, including that of a dropped column.
    max_column_number: u32,
    /// Whether a new column is captured, because the entry has no `select`.
    #[serde(default)]
    has_all_columns: bool,
    pub columns: BTreeMap<String, ColumnDefinition>,
    /// The columns added since the snapshot, each with the LSN at which it was first seen.
    #[serde(default)]
    pub added_columns: BTreeMap<String, i64>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ColumnDefinition {
    pub number: u32,
    /// With its modifiers.
    pub sql_type: String,
    pub collation: Option<String>,
    /// Changes with every `ALTER COLUMN`.
    revision: String,
    /// Whether the rows that predate the column have a value, which was never logged.
    has_initial_value: bool,
    /// The hash of each label of an enum type, by label oid.
    enum_labels: BTreeMap<u32, i32>,
}

/// A subquery for the oids of the table `c` and its partitions.
pub const PARTITION_TREE: &str = "(WITH RECURSIVE tree(oid) AS (SELECT c.oid UNION SELECT inhrelid FROM pg_inherits \
    JOIN tree ON inhparent = tree.oid) SELECT oid FROM tree)";

/// Returns `None` for a table that does not exist.
pub async fn read_definitions(
    client: &Client,
    capture: &str,
    names: &[&TableName],
) -> Result<Vec<Option<TableDefinition>>> {
    let sql = format!(
        "SELECT CASE WHEN c.oid IS NOT NULL THEN json_build_object('oid', c.oid::bigint, 'is_partitioned', c.relkind = 'p', \
         'max_column_number', c.relnatts, \
         'membership', (SELECT concat_ws(' ', p.oid, p.xmin, r.oid) FROM pg_publication p JOIN pg_publication_rel r \
            ON r.prpubid = p.oid AND r.prrelid = c.oid WHERE pubname = {}), \
         'file_ids', (SELECT coalesce(json_object_agg(oid, relfilenode::bigint), '{{}}') FROM pg_class WHERE oid = ANY (parts) AND relkind <> 'p'), \
         'attachments', (SELECT coalesce(json_object_agg(inhrelid, xmin::text), '{{}}') FROM pg_inherits WHERE inhrelid = ANY (parts) AND inhrelid <> c.oid), \
         'columns', (SELECT coalesce(json_object_agg(attname, json_build_object('number', attnum, 'sql_type', format_type(atttypid, atttypmod), \
            'collation', nullif(attcollation, 0)::regcollation::text, 'revision', a.xmin::text, \
            'has_initial_value', atthasmissing OR (c.relkind = 'p' AND EXISTS (SELECT 1 FROM pg_attribute l \
                WHERE l.attrelid = ANY (parts) AND l.attname = a.attname AND l.atthasmissing)), \
            'enum_labels', CASE WHEN atttypid < 16384 THEN '{{}}' ELSE (SELECT coalesce(json_object_agg(e.oid, hashtext(enumlabel)), '{{}}') \
                FROM pg_type t JOIN pg_enum e ON enumtypid IN (t.oid, typelem, typbasetype) WHERE t.oid = atttypid) END)), '{{}}') \
            FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped)) END AS definition \
         FROM unnest(ARRAY[{}]) WITH ORDINALITY names(name, n) LEFT JOIN pg_class c ON c.oid = to_regclass(name), \
         LATERAL (SELECT CASE WHEN c.relhassubclass THEN ARRAY{PARTITION_TREE} ELSE ARRAY[c.oid] END OFFSET 0) p(parts) ORDER BY n",
        quote_literal(capture),
        map_join(names, ", ", |name| quote_literal(&name.to_sql()))
    );
    // With thousands of tables, the estimated cost would make the server compile the query.
    client.query(&format!("SET LOCAL jit = off;{sql}")).await?.iter().map(|row| row.get_json("definition")).collect()
}

impl TableDefinition {
    pub fn retain_captured_columns(&mut self, table: &TableSpec) {
        self.has_all_columns = !matches!(table.config.select, Some(SelectList::Columns(_)));
        self.columns.retain(|name, _| is_column_captured(table, name));
    }

    pub fn record_added_columns(&mut self, saved: &Self, lsn: i64) {
        self.added_columns.clone_from(&saved.added_columns);
        let added = self.columns.keys().filter(|name| !saved.columns.contains_key(*name));
        self.added_columns.extend(added.map(|name| (name.clone(), lsn)));
    }

    /// Whether changes can still be decoded and applied as they were planned with `self`.
    pub fn is_still_valid(&self, mut current: Self) -> bool {
        current.has_all_columns = self.has_all_columns;
        current.columns.retain(|name, _| self.has_all_columns || self.columns.contains_key(name));
        current.added_columns.clone_from(&self.added_columns);
        current.max_column_number = self.max_column_number;
        // An unpartitioned table's `TRUNCATE` is logged, and a rewrite that changes no column changes no row.
        if !self.is_partitioned {
            current.file_ids.clone_from(&self.file_ids);
        }
        *self == current
    }

    /// See [`tailrace_connector_api::LogSource::compare_definitions`].
    pub async fn find_unlogged_change(
        &self,
        client: &Client,
        table: &TableSpec,
        current: &Self,
    ) -> Result<Option<String>> {
        if self.oid != current.oid {
            return Ok(Some("the table has been replaced in the source".to_owned()));
        }
        if self.membership != current.membership {
            return Ok(Some("the publication has been changed".to_owned()));
        }
        let is_rewritten =
            self.file_ids.iter().any(|(oid, file_id)| current.file_ids.get(oid).is_some_and(|id| id != file_id));
        for (name, column) in &current.columns {
            let is_changed = match self.columns.get(name).filter(|saved| saved.number == column.number) {
                None => {
                    self.columns.contains_key(name)
                        || column.number <= self.max_column_number
                        || column.has_initial_value
                        || is_rewritten
                }
                Some(saved) => {
                    let has_renamed_label =
                        saved.enum_labels.iter().any(|(oid, hash)| column.enum_labels.get(oid) != Some(hash));
                    // `timestamp` becomes `timestamptz` without a rewrite, and the log has the old text until then.
                    let has_new_type = saved.sql_type.split('(').next() != column.sql_type.split('(').next()
                        && !matches!(column.sql_type.as_str(), "text" | "character varying" | "numeric");
                    has_renamed_label || has_new_type || (is_rewritten && saved.revision != column.revision)
                }
            };
            if is_changed {
                return Ok(Some(format!("the column \"{name}\" has got values that are not in the log")));
            }
        }
        if self.is_partitioned && is_rewritten {
            return Ok(Some("a partition has been truncated or rewritten".to_owned()));
        }
        if table.propagates_deletes() && self.attachments.keys().any(|oid| !current.attachments.contains_key(oid)) {
            return Ok(Some("a partition has been dropped or detached".to_owned()));
        }
        for (oid, transaction_id) in
            current.attachments.iter().filter(|(oid, id)| self.attachments.get(oid) != Some(id))
        {
            if !is_attached_empty(client, get_table_name(table)?, *oid, transaction_id).await? {
                return Ok(Some("a partition has been attached".to_owned()));
            }
        }
        Ok(None)
    }
}

/// Whether the partition `oid` was created by the transaction that attached it, and got no row from that transaction.
async fn is_attached_empty(client: &Client, parent: &TableName, oid: u32, transaction_id: &str) -> Result<bool> {
    let sql = format!(
        "SELECT c.oid::regclass AS name, has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE') AS may_read, \
         pg_get_partition_constraintdef(c.oid) AS bounds FROM pg_class c JOIN pg_depend d ON d.classid = 'pg_type'::regclass \
         AND d.objid = c.reltype AND d.refobjid = c.oid WHERE c.oid = {oid} AND d.xmin::text = {}",
        quote_literal(transaction_id)
    );
    let Some(partition) = client.run_transaction(&sql).await?.pop() else { return Ok(false) };
    // A role may be allowed to read only the parent.
    let rows = match partition.get_bool("may_read") {
        true => format!("{} WHERE true", partition.get_text("name")),
        false => {
            format!("{} WHERE tableoid = {oid} AND {}", parent.to_sql(), partition.get("bounds").unwrap_or("true"))
        }
    };
    let sql = format!("SELECT 1 FROM {rows} AND xmin::text = {} LIMIT 1", quote_literal(transaction_id));
    Ok(client.run_transaction(&sql).await?.is_empty())
}
