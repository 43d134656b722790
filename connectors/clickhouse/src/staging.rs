//! A stage's tables, in the ledger database. `_tailrace_TARGET_STAGE_shape` is the template, and each attempt creates a
//! staging table with its structure.

use arrow_array::RecordBatch;
use serde::Deserialize;
use tailrace_journal::{CommitPlan, SplitInput, Stage, StagedSplit};
use tailrace_model::{Code, Error, ErrorKind, LoadMode, Plan, Result, TableName, ids};

use crate::apply::{PublishOperation, PublishSteps, list_partition_row_counts, move_partition};
use crate::catalog::{self, ExistingTable};
use crate::encode::RowBinaryEncoder;
use crate::http::ClickHouseClient;
use crate::layout::{LayoutDetail, TableDefinition};
use crate::quote::{quote_literal, quote_table_name};
use crate::reconcile::ReconciledStage;

/// Each insert makes a part in each partition that it has rows for.
const INSERT_BYTES: usize = 24 << 20;

/// Name prefix for a replaced table that exceeds the server's `max_table_size_to_drop`.
pub const OVERSIZED_PREFIX: &str = "_tailrace_oversized_";

fn format_stage_prefix(target: &str, stage: &str) -> String {
    format!("_tailrace_{target}_{stage}_")
}

pub struct StageTables<'a> {
    pub client: &'a ClickHouseClient,
    pub detail: LayoutDetail,
    name_prefix: String,
    template_name: String,
}

impl<'a> StageTables<'a> {
    pub fn new(client: &'a ClickHouseClient, stage: &Stage) -> Result<Self> {
        let detail = LayoutDetail::deserialize(&stage.layout)?;
        let name_prefix = format_stage_prefix(&stage.target_id, &stage.name);
        Ok(Self { client, detail, template_name: format!("{name_prefix}shape"), name_prefix })
    }

    /// Creates the table `name` with the structure of `source`. A replicated table needs its own ZooKeeper path.
    async fn create_table_as(&self, name: &str, source: &str) -> Result<()> {
        let mut statement = format!("CREATE TABLE {} AS {source}", self.client.quote_ledger_table(name));
        let replicated_table = self.detail.definition.as_existing().filter(|existing| existing.is_replicated());
        if let Some(ExistingTable { engine, engine_full, .. }) = replicated_table {
            let suffix = engine_full.splitn(5, '\'').nth(4);
            let Some(suffix) = suffix.filter(|_| engine_full.starts_with(&format!("{engine}('"))) else {
                return Err(Error::permanent(format!(
                    "the engine {engine_full} has no ZooKeeper path and replica name, so a staging table cannot be created"
                )));
            };
            statement += &format!(" ENGINE = {engine}('/tailrace/{name}', 'staging'{suffix}");
        }
        self.client.execute(&statement).await
    }

    pub async fn create_template_table(&self) -> Result<()> {
        let Self { client, detail, template_name, .. } = self;
        if detail.definition.as_existing().is_some() {
            self.create_table_as(template_name, &quote_table_name(&detail.table_name)).await?;
        }
        let Some(ddl) = detail.definition.format_ddl(&client.quote_ledger_table(template_name)) else { return Ok(()) };
        client.execute(&ddl).await
    }

    pub fn generate_table_name(&self) -> String {
        format!("{}{}", self.name_prefix, ids::generate_random_hex(6))
    }

    pub async fn create_staging_table(&self) -> Result<String> {
        let name = self.generate_table_name();
        self.create_table_as(&name, &self.client.quote_ledger_table(&self.template_name)).await.map(|()| name)
    }

    async fn check_row_count(&self, table: &str, expected: u64, error_kind: ErrorKind) -> Result<()> {
        let definition = match &self.detail.definition {
            TableDefinition::New(definition) => definition.rsplit(") ENGINE = ").next().unwrap_or_default(),
            TableDefinition::Existing(existing, _) => &existing.engine_full,
        };
        // Whether the table's engine retains every inserted row, with no deduplication or TTL.
        let keeps_all_rows = !definition.contains("ReplacingMergeTree") && !definition.contains(" TTL ");
        let actual = self.client.count_rows(&self.client.quote_ledger_table(table)).await?;
        if actual > expected || (actual < expected && keeps_all_rows) {
            return Err(Error::new(error_kind, format!("{expected} rows were sent, and staging has {actual}")));
        }
        Ok(())
    }

    /// Returns the name of the attempt's table.
    pub async fn write_split(&self, input: &mut SplitInput<'_>) -> Result<String> {
        let Self { client, detail, .. } = self;
        let table = self.create_staging_table().await?;
        let encoder = RowBinaryEncoder::new(&detail.insert_columns, &input.plan.source.key, client.version);
        let into = format!("{} ({})", client.quote_ledger_table(&table), detail.format_column_list());
        let mut pending = Vec::new();
        loop {
            let fill_buffer = async {
                let mut buffer = Vec::new();
                while buffer.len() < INSERT_BYTES {
                    let encode = |batch| ((), encoder.encode_batch(&batch, &mut buffer));
                    let Some(()) = input.encode_next_batch(encode).await? else { break };
                }
                Ok(buffer)
            };
            let insert = async {
                if pending.is_empty() {
                    return Ok(());
                }
                // A random token prevents the server from deduplicating this insert against an identical earlier one.
                client.insert_rows(&into, &pending, &ids::generate_random_hex(8)).await
            };
            let ((), buffer) = futures::try_join!(insert, fill_buffer)?;
            input.meter().record_rows(0, buffer.len());
            if buffer.is_empty() {
                break;
            }
            pending = buffer;
        }
        self.check_row_count(&table, input.accepted_row_count(), ErrorKind::Transient).await.map(|()| table)
    }

    pub async fn prepare_commit(
        &self,
        plan: &Plan,
        splits: &[StagedSplit],
        deleted_keys: Option<&RecordBatch>,
    ) -> Result<CommitPlan> {
        let Self { client, detail, .. } = self;
        let tables: Vec<_> = splits.iter().filter_map(|split| split.locations.as_str()).collect();
        let merged_table = client.quote_ledger_table(tables[0]);
        let rows_written: u64 = splits.iter().map(|split| split.commit.rows).sum();
        for table in &tables[1..] {
            let name = TableName::new(&client.ledger_database, *table);
            for (partition, _) in list_partition_row_counts(client, &name).await? {
                move_partition(client, table, &partition, &merged_table).await?;
            }
        }
        self.check_row_count(tables[0], rows_written, ErrorKind::Conflict).await?;
        if detail.needs_unique_keys && client.count_rows(&format!("{merged_table} FINAL")).await? < rows_written {
            let message = "a key occurs more than once, and no column determines which row is newest; set `version_by`";
            return Err(Error::permanent(message));
        }
        let mut staged = ReconciledStage { table: tables[0].to_owned(), rows_written, ..ReconciledStage::default() };
        if rows_written > 0 && !detail.dedup_columns.is_empty() {
            staged = self.reconcile_append(&staged.table, plan).await?;
        } else if rows_written > 0 && !detail.primary_key.is_empty() {
            staged = self.remove_moved_rows(staged).await?;
        } else if let Some(deleted_keys) = deleted_keys.filter(|_| !detail.truncates) {
            staged = self.remove_deleted_rows(staged, &plan.source.key, deleted_keys).await?;
        }
        self.build_commit_plan(plan.load.table.mode, staged).await
    }

    /// Chooses the operation that moves the staged rows into the target, and computes the row counts.
    async fn build_commit_plan(&self, mode: LoadMode, staged: ReconciledStage) -> Result<CommitPlan> {
        let Self { client, detail, .. } = self;
        let ReconciledStage { table: staging_table, rows_written, rewritten_partitions, rows_moved } = staged;
        let target = detail.table_name.clone();
        let staging = TableName::new(&client.ledger_database, &staging_table);
        let current_table = catalog::find_table(client, &target).await?;
        if current_table.as_ref().map(|table| &table.uuid) != detail.definition.as_existing().map(|table| &table.uuid) {
            return Err(Error::new(ErrorKind::Conflict, "the target changed after the load was planned"));
        }
        let Some(ExistingTable { uuid, .. }) = catalog::find_table(client, &staging).await? else {
            return Err(Error::new(ErrorKind::Conflict, "the staging table no longer exists"));
        };
        let target_partitions = list_partition_row_counts(client, &target).await?;
        let mut partition_ids: Vec<_> = list_partition_row_counts(client, &staging).await?.into_keys().collect();
        let is_delete_insert = mode == LoadMode::DeleteInsert;
        let replaced_partitions = target_partitions.iter().filter(|(id, _)| {
            detail.truncates || (is_delete_insert && partition_ids.contains(id) && !rewritten_partitions.contains(id))
        });
        let rows_before = target_partitions.values().sum();
        let rows_deleted = replaced_partitions.map(|(_, row_count)| row_count).sum::<u64>() + rows_moved;
        let (operation, uuid) = match current_table {
            None => (PublishOperation::RenameTable, uuid),
            Some(existing) if detail.truncates && detail.can_exchange => {
                if !existing.comment.is_empty() {
                    let comment = quote_literal(&existing.comment);
                    let statement = format!("ALTER TABLE {} MODIFY COMMENT {comment}", quote_table_name(&staging));
                    client.execute(&statement).await?;
                }
                (PublishOperation::ExchangeTables { old_uuid: existing.uuid }, uuid)
            }
            Some(existing) if detail.truncates || is_delete_insert || !rewritten_partitions.is_empty() => {
                let is_rewritten = |id: &String| detail.truncates || rewritten_partitions.contains(id);
                let rewritten_ids = target_partitions.into_keys().filter(is_rewritten);
                partition_ids.extend(Vec::from_iter(rewritten_ids.filter(|id| !partition_ids.contains(id))));
                (PublishOperation::ReplacePartitions(partition_ids), existing.uuid)
            }
            Some(existing) => (PublishOperation::MovePartitions(partition_ids), existing.uuid),
        };
        let add_columns_clause =
            if let TableDefinition::Existing(_, clause) = &detail.definition { clause.clone() } else { None };
        let steps = serde_json::to_value(PublishSteps { target, staging_table, add_columns_clause, operation })?;
        let relation_id = catalog::compute_relation_id(&uuid);
        Ok(CommitPlan { steps, relation_id, rows_before, rows_written, rows_deleted })
    }
}

pub async fn list_tables(client: &ClickHouseClient, prefix: &str) -> Result<Vec<String>> {
    let [ledger, prefix] = [&*client.ledger_database, prefix].map(quote_literal);
    let query = format!("SELECT name FROM system.tables WHERE database = {ledger} AND startsWith(name, {prefix})");
    client.query_column(&query).await
}

/// Lists the tables repeatedly, to find one that is renamed concurrently.
pub async fn discard_stage(client: &ClickHouseClient, target: &str, stage: &str) -> Result<()> {
    // After `EXCHANGE TABLES`, one of the stage's tables is the old target, which can be of any size.
    let limit_override = Vec::from_iter(client.build_limit_override("max_table_size_to_drop"));
    while let tables @ [_, ..] = &list_tables(client, &format_stage_prefix(target, stage)).await?[..] {
        for table in tables {
            let table = client.quote_ledger_table(table);
            match client.execute_with_settings(&format!("DROP TABLE IF EXISTS {table} SYNC"), &limit_override).await {
                Err(error) if error.code == Some(Code::TableTooLargeToDrop) => {
                    let name = client.quote_ledger_table(&format!("{OVERSIZED_PREFIX}{}", ids::generate_random_hex(6)));
                    client.execute(&format!("RENAME TABLE {table} TO {name}")).await?;
                }
                result => result?,
            }
        }
    }
    Ok(())
}
