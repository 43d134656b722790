//! Moves a committed load's rows into the target. No statement has an effect once the staging table is dropped.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tailrace_connector_api::failpoint;
use tailrace_model::{Code, Error, Result, TableName, ids};

use crate::catalog::{self, build_name_condition};
use crate::http::ClickHouseClient;
use crate::quote::{quote_literal, quote_table_name};
use crate::staging;

const ALLOW_EMPTY_SOURCE_SETTING: &str = "allow_replace_partition_from_empty_source";

/// Stored in the ledger, so part of the ledger format.
#[derive(Serialize, Deserialize)]
pub struct PublishSteps {
    pub target: TableName,
    /// The staging table, in the ledger's database.
    #[serde(rename = "rows")]
    pub staging_table: String,
    /// The text that follows the target's name in `ALTER TABLE`.
    #[serde(rename = "additions")]
    pub add_columns_clause: Option<String>,
    #[serde(rename = "step")]
    pub operation: PublishOperation,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PublishOperation {
    /// The target does not exist, and the staging table is renamed to it.
    #[serde(rename = "become")]
    RenameTable,
    #[serde(rename = "exchange")]
    ExchangeTables { old_uuid: String },
    /// Replaces these target partitions with the staging table's.
    #[serde(rename = "replace")]
    ReplacePartitions(Vec<String>),
    /// Moves these partitions' parts out of the staging table, so a repeated move has no effect.
    #[serde(rename = "move")]
    MovePartitions(Vec<String>),
}

/// Returns the row count of each partition of `table`, by partition id.
pub async fn list_partition_row_counts(client: &ClickHouseClient, table: &TableName) -> Result<BTreeMap<String, u64>> {
    let query = format!(
        "SELECT partition_id, sum(rows) FROM system.parts WHERE active AND {} GROUP BY partition_id ORDER BY partition_id",
        build_name_condition(table, "table")
    );
    let rows = client.query_rows(&query).await?;
    Ok(rows.into_iter().map(|[id, row_count]| (id, row_count.parse().unwrap_or_default())).collect())
}

pub async fn move_partition(client: &ClickHouseClient, from: &str, partition: &str, into: &str) -> Result<()> {
    let from = client.quote_ledger_table(from);
    let partition = quote_literal(partition);
    client.execute(&format!("ALTER TABLE {from} MOVE PARTITION ID {partition} TO TABLE {into}")).await?;
    purge_removed_parts(client, &from).await;
    Ok(())
}

/// Older servers keep removed parts on disk for a while, and restore them on restart. Dropping any partition deletes
/// them immediately. A newer server may reject the dummy id, and does not need this.
async fn purge_removed_parts(client: &ClickHouseClient, table: &str) {
    let _ = client.execute(&format!("ALTER TABLE {table} DROP PARTITION ID 'none'")).await;
}

impl PublishSteps {
    pub async fn apply(&self, client: &ClickHouseClient) -> Result<()> {
        let Some(staging_table) = staging::list_tables(client, &self.staging_table).await?.pop() else { return Ok(()) };
        let result = self.move_into_target(client, &staging_table).await;
        if result.as_ref().is_err_and(|error| error.code == Some(Code::UnknownTable))
            && catalog::find_table(client, &TableName::new(&client.ledger_database, &staging_table)).await?.is_none()
        {
            return Err(Error::transient("another attempt has taken the staging table over"));
        }
        result
    }

    async fn move_into_target(&self, client: &ClickHouseClient, staging_table: &str) -> Result<()> {
        let target = quote_table_name(&self.target);
        let staging = client.quote_ledger_table(staging_table);
        if let Some(add_columns_clause) = &self.add_columns_clause
            && let PublishOperation::ReplacePartitions(_) | PublishOperation::MovePartitions(_) = self.operation
        {
            client.execute(&format!("ALTER TABLE {target} {add_columns_clause}")).await?;
        }
        failpoint::reach("apply.step").await?;
        match &self.operation {
            PublishOperation::RenameTable => {
                client.create_database(self.target.schema.as_deref().unwrap_or_default()).await?;
                client.execute(&format!("RENAME TABLE {staging} TO {target}")).await?;
            }
            // A second exchange would swap the tables back, so each attempt first gives staging a private name.
            PublishOperation::ExchangeTables { old_uuid } => {
                let name = format!("{}_{}", self.staging_table, ids::generate_random_hex(4));
                let private_name = client.quote_ledger_table(&name);
                client.execute(&format!("RENAME TABLE {staging} TO {private_name}")).await?;
                let current_table = catalog::find_table(client, &self.target).await?;
                failpoint::reach("apply.step").await?;
                if current_table.is_some_and(|current_table| current_table.uuid == *old_uuid) {
                    client.execute(&format!("EXCHANGE TABLES {private_name} AND {target}")).await?;
                }
            }
            PublishOperation::ReplacePartitions(partitions) => {
                let setting_rows = format!("system.settings WHERE name = '{ALLOW_EMPTY_SOURCE_SETTING}'");
                let has_setting = client.count_rows(&setting_rows).await? > 0;
                let mut settings = Vec::from_iter(has_setting.then_some((ALLOW_EMPTY_SOURCE_SETTING, "1")));
                settings.extend(client.build_limit_override("max_partition_size_to_drop"));
                for partition in partitions {
                    let id = quote_literal(partition);
                    let statement = format!("ALTER TABLE {target} REPLACE PARTITION ID {id} FROM {staging}");
                    client.execute_with_settings(&statement, &settings).await?;
                    purge_removed_parts(client, &target).await;
                    failpoint::reach("apply.step").await?;
                }
            }
            PublishOperation::MovePartitions(partitions) => {
                for partition in partitions {
                    move_partition(client, staging_table, partition, &target).await?;
                    failpoint::reach("apply.step").await?;
                }
            }
        }
        Ok(())
    }
}
