//! Finds the target's rows by a list of keys: to read their values, or to stage their partitions without them.

use arrow_array::{RecordBatch, StringViewArray};
use futures::TryStreamExt;
use tailrace_codec::text;
use tailrace_connector_api::BatchHandler;
use tailrace_model::{Column, DataType, Error, Result, ids, map_join};

use crate::encode::RowBinaryEncoder;
use crate::layout::InsertColumn;
use crate::quote::{quote_identifier, quote_identifiers, quote_table_name};
use crate::reconcile::ReconciledStage;
use crate::staging::StageTables;

const INDEX_COLUMN: &str = "_tailrace_index";

impl StageTables<'_> {
    /// Returns the quoted name of a new table that has `keys` and their indexes. It is dropped with the stage.
    async fn create_key_table(&self, key: &[String], keys: &RecordBatch) -> Result<String> {
        let Self { client, detail, .. } = self;
        let find_column = |name: &String| detail.insert_columns.iter().find(|column| column.name == *name).cloned();
        let index_column =
            InsertColumn { name: INDEX_COLUMN.to_owned(), sql_type: "UInt64".to_owned(), is_bytes: false };
        let columns: Vec<_> = key.iter().filter_map(find_column).chain([index_column]).collect();
        let table = client.quote_ledger_table(&self.generate_table_name());
        let definitions = map_join(&columns, ", ", InsertColumn::format_definition);
        client.execute(&format!("CREATE TABLE {table} ({definitions}) ENGINE = MergeTree ORDER BY tuple()")).await?;
        let indexes = StringViewArray::from_iter_values((0..keys.num_rows()).map(|index| index.to_string()));
        let mut rows = Vec::new();
        // A key that its column cannot hold has no row in the target, so its reject is ignored.
        RowBinaryEncoder::new(&columns, key, client.version)
            .encode_batch(&text::append_columns(keys, [(INDEX_COLUMN, indexes)]), &mut rows);
        client.insert_rows(&table, &rows, &ids::generate_random_hex(8)).await.map(|()| table)
    }

    pub async fn look_up_rows(
        &self,
        key: &[String],
        keys: &RecordBatch,
        columns: &[Column],
        handler: &mut BatchHandler<'_>,
    ) -> Result<()> {
        let key_table = self.create_key_table(key, keys).await?;
        let build_value = |Column { name, .. }: &Column| {
            let existing = self.detail.definition.list_existing_columns().iter().find(|column| column.name == *name);
            let missing_error = || Error::permanent(format!("the target's column \"{name}\" cannot be read"));
            let (column, column_type) = existing.and_then(|column| column.to_column()).ok_or_else(missing_error)?;
            Ok(column_type.build_text_expression(&quote_identifier(name), column.data_type.name == "bytea"))
        };
        let values: Vec<_> = columns.iter().map(build_value).collect::<Result<_>>()?;
        let key = quote_identifiers(key);
        let query = format!(
            "SELECT toString({INDEX_COLUMN}), {} FROM (SELECT * FROM {} FINAL WHERE ({key}) IN (SELECT {key} FROM {key_table})) t \
             ALL INNER JOIN {key_table} s USING ({key})",
            values.join(", "),
            quote_table_name(&self.detail.table_name)
        );
        let columns = [&[Column::new(INDEX_COLUMN, DataType::from_name("bigint"))], columns].concat();
        let mut batches = self.client.stream_query(&query, &columns).await?;
        while let Some(row_batch) = batches.try_next().await? {
            handler(row_batch.batch)?;
        }
        Ok(())
    }

    /// Stages copies of the partitions that have a deleted row, or a row that has moved to another partition.
    pub async fn remove_deleted_rows(
        &self,
        staged: ReconciledStage,
        key: &[String],
        deleted_keys: &RecordBatch,
    ) -> Result<ReconciledStage> {
        let Self { client, detail, .. } = self;
        let incoming_table = client.quote_ledger_table(&staged.table);
        let target = quote_table_name(&detail.table_name);
        let key_list = quote_identifiers(key);
        let is_incoming = format!("({key_list}) IN (SELECT {key_list} FROM {incoming_table})");
        let mut is_deleted = "0".to_owned();
        if deleted_keys.num_rows() > 0 {
            is_deleted =
                format!("({key_list}) IN (SELECT {key_list} FROM {})", self.create_key_table(key, deleted_keys).await?);
        }
        let mut partitions = self.list_partitions(&target, &is_deleted).await?;
        if detail.definition.as_existing().is_some_and(|existing| !existing.partition_key.is_empty()) {
            let has_moved =
                format!("({key_list}, _partition_id) NOT IN (SELECT {key_list}, _partition_id FROM {incoming_table})");
            partitions.extend(self.list_partitions(&target, &format!("{is_incoming} AND {has_moved}")).await?);
        }
        if partitions.is_empty() {
            return Ok(staged);
        }
        partitions.extend(self.list_partitions(&incoming_table, "1").await?);
        let table = self.create_staging_table().await?;
        self.copy_rows(&table, &detail.format_column_list(), &incoming_table, "1").await?;
        self.copy_partitions(&table, &partitions, &format!("{is_deleted} OR {is_incoming}")).await?;
        let rows_moved = client.count_rows(&format!("{target} FINAL WHERE {is_deleted}")).await?;
        Ok(ReconciledStage { table, rewritten_partitions: partitions, rows_moved, ..staged })
    }
}
