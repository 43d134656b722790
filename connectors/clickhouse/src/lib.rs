//! ClickHouse as a sink.

mod apply;
mod catalog;
mod encode;
mod http;
mod keys;
mod layout;
mod quote;
mod reconcile;
mod records;
mod staging;
mod types;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use catalog::ExistingTable;
use http::ClickHouseClient;
use serde::Deserialize;
use serde_json::Value;
use staging::StageTables;
use tailrace_config::Connection;
use tailrace_connector_api::{BatchHandler, Connector, Reject, RowBatchStream, Sink, Source};
use tailrace_journal::{
    CommitPlan, JournalSink, LayoutRequest, SplitInput, Stage, StagedSplit, StagingStore, TargetLayout, TargetSnapshot,
};
use tailrace_model::{Column, Error, Plan, Result, SchemaChanges, TableName, TableSpec, ids, map_join};

pub const SCHEME: &str = "clickhouse";

pub struct ClickHouseConnector;

#[async_trait]
impl Connector for ClickHouseConnector {
    async fn connect_source(&self, connection: &Connection, _id: &str) -> Result<Box<dyn Source>> {
        Err(Error::usage(format!("the connection {} is ClickHouse, which cannot be a source", connection.name)))
    }

    async fn connect_sink(&self, connection: &Connection, _id: &str) -> Result<Box<dyn Sink>> {
        let client = ClickHouseClient::connect(connection).await;
        Ok(Box::new(JournalSink::new(client.map_err(|error| error.with_connection_context(&connection.name))?)))
    }
}

#[async_trait]
impl StagingStore for ClickHouseClient {
    fn resolve_target_name(&self, into: &TableName) -> Result<String> {
        Ok(self.qualify_name(into).to_string())
    }

    fn validate_table(&self, table: &TableSpec) -> Result<()> {
        let has_deletes = table.propagates_deletes() && !table.is_captured();
        if table.get_schema_changes() == SchemaChanges::Recreate || has_deletes {
            let key = if has_deletes { "deletes" } else { "schema_changes: recreate" };
            return Err(Error::usage(format!("`{key}` does not apply to ClickHouse")));
        }
        // The last two are for Greenplum, and have no effect here, so that one job can load both.
        let options = ["cursor", "partition_by", "order_by", "engine", "distributed_by", "storage"];
        table.check_target_options(&options, "ClickHouse")
    }

    async fn inspect_target(&self, table: &TableSpec, cursor: Option<&String>) -> Result<TargetSnapshot> {
        self.read_snapshot(&self.qualify_name(&table.into), cursor).await
    }

    async fn plan_layout(&self, request: LayoutRequest<'_>, snapshot: &TargetSnapshot) -> Result<TargetLayout> {
        layout::plan_layout(self, request, snapshot).await
    }

    async fn prepare_stage(&self, stage: &Stage) -> Result<()> {
        StageTables::new(self, stage)?.create_template_table().await
    }

    async fn write_split(&self, stage: &Stage, _split_index: usize, input: &mut SplitInput<'_>) -> Result<Value> {
        StageTables::new(self, stage)?.write_split(input).await.map(Value::from)
    }

    async fn save_rejects(&self, _stage: &Stage, plan: &Plan, rejects: Vec<Reject>) -> Result<()> {
        let target = self.resolve_target_name(&plan.load.table.into)?;
        let table = self.quote_ledger_table("rejects");
        let statement = format!(
            "CREATE TABLE IF NOT EXISTS {table} (target String, run_id String, column_name String, reason String, row String, \
             rejected_at DateTime('UTC') DEFAULT now()) ENGINE = MergeTree ORDER BY (target, rejected_at)"
        );
        self.execute(&statement).await?;
        let mut rows = Vec::new();
        for Reject { row, column, reason, .. } in rejects {
            for value in [target.as_str(), &plan.load.run_id, &column.unwrap_or_default(), &reason, &row] {
                encode::write_string(&mut rows, value.as_bytes());
            }
        }
        let into = format!("{table} (target, run_id, column_name, reason, row)");
        self.insert_rows(&into, &rows, &ids::generate_random_hex(8)).await
    }

    async fn prepare_commit(
        &self,
        stage: &Stage,
        plan: &Plan,
        splits: &[StagedSplit],
        deleted_keys: Option<&RecordBatch>,
    ) -> Result<CommitPlan> {
        StageTables::new(self, stage)?.prepare_commit(plan, splits, deleted_keys).await
    }

    async fn look_up_rows(
        &self,
        stage: &Stage,
        plan: &Plan,
        keys: &RecordBatch,
        columns: &[Column],
        handler: &mut BatchHandler<'_>,
    ) -> Result<()> {
        StageTables::new(self, stage)?.look_up_rows(&plan.source.key, keys, columns, handler).await
    }

    async fn apply_steps(&self, steps: &Value) -> Result<()> {
        apply::PublishSteps::deserialize(steps)?.apply(self).await
    }

    async fn list_stages(&self, target: &str) -> Result<Vec<String>> {
        let tables = staging::list_tables(self, &format!("_tailrace_{target}_")).await?;
        let stages = tables.iter().map(|table| map_join(table.split('_').skip(3).take(2), "_", str::to_owned));
        Ok(std::collections::BTreeSet::from_iter(stages).into_iter().collect())
    }

    async fn discard_stage(&self, target: &str, stage: &str) -> Result<()> {
        staging::discard_stage(self, target, stage).await
    }

    async fn scan_target(&self, table: &TableSpec, snapshot: &TargetSnapshot) -> Result<(Vec<Column>, RowBatchStream)> {
        self.scan_table(&self.qualify_name(&table.into), &ExistingTable::deserialize(&snapshot.detail)?).await
    }
}
