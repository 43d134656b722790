//! Reconciles staged rows with the target's. Rows cannot be updated, so corrected copies of partitions are staged.

use tailrace_ledger::{build_reused_cursor_error, may_reuse_cursor};
use tailrace_model::{Plan, Result, ids, map_join};

use crate::quote::{quote_identifier, quote_identifiers, quote_literal, quote_table_name};
use crate::staging::StageTables;

/// A staging table that contains all rows that a load puts into the target.
#[derive(Default)]
pub struct ReconciledStage {
    pub table: String,
    /// Number of new or changed rows in `table`.
    pub rows_written: u64,
    /// The target partitions of which `table` has corrected copies.
    pub rewritten_partitions: Vec<String>,
    /// Number of rows omitted from those copies because they were deleted, or moved to other partitions.
    pub rows_moved: u64,
}

impl StageTables<'_> {
    /// Copies the rows of `from` that meet `condition` into the staging table `into`.
    pub async fn copy_rows(&self, into: &str, columns: &str, from: &str, condition: &str) -> Result<()> {
        let into = self.client.quote_ledger_table(into);
        let insert = format!("INSERT INTO {into} ({columns}) SELECT {columns} FROM {from} WHERE {condition}");
        let token = ids::generate_random_hex(8);
        // Older servers treat blocks that several threads insert with one token as duplicates.
        let settings = [("insert_deduplication_token", &*token), ("max_insert_threads", "1")];
        self.client.execute_with_settings(&insert, &settings).await
    }

    /// Copies the target's `partitions` into the staging table `into`, except rows that meet `replaced_condition`.
    pub async fn copy_partitions(&self, into: &str, partitions: &[String], replaced_condition: &str) -> Result<()> {
        let columns = self.detail.definition.list_existing_columns().iter().filter(|column| !column.is_computed);
        let columns = quote_identifiers(columns.map(|column| &column.name));
        let partition_ids = map_join(partitions, ", ", |id| quote_literal(id));
        let condition = format!("_partition_id IN ({partition_ids}) AND NOT ({replaced_condition})");
        // Copying loses the order of a key's rows, which is what makes one of them the newest.
        let is_replacing =
            self.detail.definition.as_existing().is_some_and(|existing| existing.engine.contains("Replacing"));
        let from = quote_table_name(&self.detail.table_name) + if is_replacing { " FINAL" } else { "" };
        self.copy_rows(into, &columns, &from, &condition).await
    }

    pub async fn list_partitions(&self, table: &str, condition: &str) -> Result<Vec<String>> {
        self.client.query_column(&format!("SELECT DISTINCT _partition_id FROM {table} WHERE {condition}")).await
    }

    /// Stages the rows of `incoming_table` that are missing from the target or have different values there.
    pub async fn reconcile_append(&self, incoming_table: &str, plan: &Plan) -> Result<ReconciledStage> {
        let Self { client, detail, .. } = self;
        let incoming_table = client.quote_ledger_table(incoming_table);
        let target = quote_table_name(&detail.table_name);
        let in_window = detail.cursor.as_deref().map(quote_identifier).map_or_else(
            || "1".to_owned(),
            |cursor| format!("({cursor} >= (SELECT min({cursor}) FROM {incoming_table}) OR {cursor} IS NULL)"),
        );
        let has_column = |name| detail.definition.list_existing_columns().iter().any(|column| column.name == name);
        let names = detail.insert_columns[..detail.source_column_count].iter().map(|column| column.name.as_str());
        let (mut existing_columns, added_columns): (Vec<_>, Vec<_>) = names.partition(|name| has_column(*name));
        let row_hash = format!("sipHash128(toString(tuple({})))", quote_identifiers(&existing_columns));
        let added_clause = map_join(added_columns, "", |name| format!(" OR {} IS NOT NULL", quote_identifier(name)));
        let is_changed = format!("{row_hash} NOT IN (SELECT {row_hash} FROM {target} WHERE {in_window}){added_clause}");
        let table = self.create_staging_table().await?;
        self.copy_rows(&table, &detail.format_column_list(), &incoming_table, &is_changed).await?;

        let changed_table = client.quote_ledger_table(&table);
        let dedup_columns = quote_identifiers(&detail.dedup_columns);
        let is_stale = format!("({dedup_columns}) IN (SELECT {dedup_columns} FROM {changed_table})");
        let rows_written = client.count_rows(&changed_table).await?;
        let mut partitions = self.list_partitions(&target, &format!("{in_window} AND {is_stale}")).await?;
        existing_columns.retain(|name| detail.cursor.as_deref() != Some(*name));
        let can_compare = !partitions.is_empty() && !existing_columns.is_empty();
        if can_compare && may_reuse_cursor(&plan.load, &plan.source, &detail.dedup_columns) {
            // A corrected row keeps at least half of its values.
            let build_hash = |name: &&str| format!("sipHash64(toString(tuple({})))", quote_identifier(name));
            let hashes = map_join(&existing_columns, ", ", build_hash);
            let select =
                format!("SELECT toString(tuple({dedup_columns})) AS _tailrace_id, [{hashes}] AS _tailrace_hashes");
            let pairs = format!(
                "({select} FROM {target} WHERE {is_stale}) t JOIN ({select} FROM {changed_table}) s USING _tailrace_id"
            );
            let equal_count = "arrayCount((x, y) -> x = y, t._tailrace_hashes, s._tailrace_hashes)";
            let is_dissimilar = format!("SELECT avg({equal_count}) * 2 < {} FROM {pairs}", existing_columns.len());
            if client.query_column(&is_dissimilar).await?.concat() == "1" {
                return Err(build_reused_cursor_error());
            }
        }
        if !partitions.is_empty() {
            partitions.extend(self.list_partitions(&changed_table, "1").await?);
            self.copy_partitions(&table, &partitions, &is_stale).await?;
        }
        Ok(ReconciledStage { table, rows_written, rewritten_partitions: partitions, rows_moved: 0 })
    }

    /// Stages copies of the partitions that incoming rows have moved out of, without those rows.
    pub async fn remove_moved_rows(&self, staged: ReconciledStage) -> Result<ReconciledStage> {
        let Self { client, detail, .. } = self;
        let incoming_table = client.quote_ledger_table(&staged.table);
        let target = quote_table_name(&detail.table_name);
        let key = quote_identifiers(&detail.primary_key);
        let incoming_ids = map_join(self.list_partitions(&incoming_table, "1").await?, ", ", |id| quote_literal(&id));
        let incoming_key_condition = format!("({key}) IN (SELECT {key} FROM {incoming_table})");
        let moved_condition = format!("_partition_id NOT IN ({incoming_ids}) AND {incoming_key_condition}");
        let partitions = self.list_partitions(&target, &moved_condition).await?;
        if partitions.is_empty() {
            return Ok(staged);
        }
        // The attempts' tables are not modified, so that `prepare_commit` is idempotent.
        let table = self.create_staging_table().await?;
        self.copy_rows(&table, &detail.format_column_list(), &incoming_table, "1").await?;
        self.copy_partitions(&table, &partitions, &incoming_key_condition).await?;
        let rows_moved = client.count_rows(&format!("{target} WHERE {moved_condition}")).await?;
        Ok(ReconciledStage { table, rewritten_partitions: partitions, rows_moved, ..staged })
    }
}
