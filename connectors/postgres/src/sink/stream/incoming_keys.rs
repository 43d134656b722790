//! Deletes the target rows that incoming messages replay, overwrite or delete.
//!
//! The messages' keys and positions are sent as array parameters, since a staging table for each batch would bloat
//! Greenplum's catalog. In these statements `s` is the incoming messages, `t` is the target and `d` is the
//! `deleted_keys` table.

use arrow_array::cast::AsArray;
use arrow_array::{RecordBatch, StringViewArray};
use tailrace_codec::text;
use tailrace_connector_api::{Change, RowBatch, RowOperation, filter_rows};
use tailrace_model::MetadataColumn::{self, Key, Offset, Partition, Timestamp, Topic};
use tailrace_model::{
    Plan, Result, Retention, TopicCheckpoint, build_deleted_key_sql, map_join, quote_identifier, quote_literal,
};
use tokio_postgres::Row;
use tokio_postgres::types::{ToSql, Type};

use super::build_join_settings_sql;
use super::versions::{Event, chain_versions};
use crate::client::{Client, ServerResult};
use crate::sink::detail::SinkDetail;
use crate::sink::ledger::Ledger;
use crate::sink::removal::{RemovalCause, RowRemoval, build_replaceable_filter};
use crate::sink::send::RowSender;

const DELETE_OPERATIONS: [RowOperation; 2] = [RowOperation::Delete, RowOperation::Tombstone];

pub struct IncomingKeys<'a> {
    client: &'a Client,
    plan: &'a Plan,
    detail: &'a SinkDetail,
    checkpoint: TopicCheckpoint,
    deleted_keys_table: String,
    /// The indexes of a merged table's key columns.
    key: Vec<usize>,
    effects: Vec<RowOperation>,
    /// `effects`, as the statements receive them.
    effect_codes: Vec<i32>,
    partitions: Vec<i32>,
    offsets: Vec<i64>,
    /// One array each for the timestamps, the message keys, and then each key column.
    text_arrays: Vec<Vec<Option<&'a str>>>,
    /// The index of the target column for each element of `text_arrays`.
    column_indexes: Vec<usize>,
}

#[derive(Clone, Copy, Default)]
pub struct RemovedRowCounts {
    pub deleted: u64,
    pub overwritten: u64,
}

impl<'a> IncomingKeys<'a> {
    pub fn new(RowSender { client, plan, detail, .. }: RowSender<'a>, batches: &'a [RowBatch]) -> Result<Self> {
        let table = &plan.load.table;
        let find =
            |name: &str| detail.columns.iter().position(|(other, _)| other == name).expect("the plan has the column");
        let key: Vec<_> = table.get_merge_key().iter().map(|name| find(name)).collect();
        let metadata_names = [Timestamp, Key].map(|column| table.get_metadata_column_name(column));
        let column_indexes = [&metadata_names.map(find)[..], &key].concat();
        let deletes_row = |change: &&Change| change.is_replayed || !key.is_empty();
        let changes = || batches.iter().flat_map(|batch| &batch.changes).filter(deletes_row);
        let text_arrays = column_indexes.iter().map(|column| {
            let values =
                batches.iter().flat_map(|batch| batch.changes.iter().zip(batch.batch.column(*column).as_string_view()));
            values.filter(|(change, _)| deletes_row(change)).map(|(_, value)| value).collect()
        });
        Ok(Self {
            client,
            plan,
            detail,
            checkpoint: serde_json::from_value(plan.source.checkpoint.clone().unwrap_or_default())?,
            deleted_keys_table: format!("{}.deleted_keys", Ledger::new(client).schema),
            effects: changes().map(|change| change.operation).collect(),
            effect_codes: changes().map(|change| change.operation as i32).collect(),
            partitions: changes().map(|change| change.partition as i32).collect(),
            offsets: changes().map(|change| change.offset).collect(),
            text_arrays: text_arrays.collect(),
            key,
            column_indexes,
        })
    }

    /// Deletes the rows that `batches` replace, adds their number to `removed`, and returns the rows to insert.
    pub async fn apply(&self, batches: &[RowBatch], removed: &mut RemovedRowCounts) -> ServerResult<Vec<RecordBatch>> {
        if self.key.is_empty() {
            removed.overwritten += self.delete_replayed_rows().await?;
            return Ok(batches.iter().map(|batch| batch.batch.clone()).collect());
        }
        if let Some(retention) = self.plan.load.table.get_retention() {
            return self.apply_with_retention(retention, batches, removed).await;
        }
        let mut newest = self.delete_superseded_rows(removed).await?.into_iter().peekable();
        let mut row_numbers = 1..;
        let mut is_newest = |_| row_numbers.next().is_some_and(|number| newest.next_if_eq(&number).is_some());
        Ok(batches.iter().map(|batch| filter_rows(&batch.batch, &mut is_newest)).collect())
    }

    /// Like [`Self::apply`], for a table that keeps removed rows. It adds the retention's columns to the rows.
    async fn apply_with_retention(
        &self,
        retention: Retention,
        batches: &[RowBatch],
        removed: &mut RemovedRowCounts,
    ) -> ServerResult<Vec<RecordBatch>> {
        self.tune_planner().await?;
        let rows = self.query_with_arrays(&self.build_new_events_query()).await?;
        let events = rows.iter().map(|row| {
            let index = row.get::<_, i64>(0) as usize - 1;
            let message_key = self.text_arrays[1][index];
            Event { index, operation: self.effects[index], key_rank: row.get(1), message_key, time: row.get(2) }
        });
        let versions = chain_versions(events, self.effects.len(), retention);
        self.record_deleted_keys().await?;
        for effect in [RowOperation::Tombstone, RowOperation::Delete, RowOperation::Insert] {
            let indexes = versions.first_event_indexes.iter().filter(|index| self.effects[**index] == effect);
            let numbers = map_join(indexes, ",", |index| (index + 1).to_string());
            if numbers.is_empty() {
                continue;
            }
            let (cause, count) = match effect {
                RowOperation::Insert => (RemovalCause::Superseded, &mut removed.overwritten),
                _ => (RemovalCause::Deleted, &mut removed.deleted),
            };
            let incoming = self.build_incoming_relation(&[effect]);
            let relation =
                format!("(SELECT s.* FROM {incoming} JOIN unnest('{{{numbers}}}'::bigint[]) f(n) USING (n)) s");
            let removal =
                RowRemoval { plan: self.plan, detail: self.detail, cause, time: "coalesce(s.ts, now())".to_owned() };
            *count += self
                .execute_with_arrays(&removal.build_sql(Some(&relation), &self.build_match_condition(effect)))
                .await?;
        }
        let mut intervals = versions.intervals.into_iter();
        let extend_batch = |RowBatch { batch, .. }: &RowBatch| {
            let intervals: Vec<_> = intervals.by_ref().take(batch.num_rows()).collect();
            let columns = retention.list_column_names().iter().enumerate().map(|(column_index, name)| {
                let get_value = |(start, end)| retention.list_values(start, end).nth(column_index).flatten();
                (*name, StringViewArray::from_iter(intervals.iter().map(|interval| interval.and_then(get_value))))
            });
            filter_rows(&text::append_columns(batch, columns), |row| intervals[row].is_some())
        };
        Ok(batches.iter().map(extend_batch).collect())
    }

    /// Returns a query for the number, key rank and time of each message that the target has not applied, in order.
    fn build_new_events_query(&self) -> String {
        let keys = self.join_key_columns(", ", |alias, _| alias.to_owned());
        let target = self.detail.target.name.to_sql();
        let is_applied = format!("NOT {}", self.build_supersedes_row_condition(">"));
        let all_effects = [RowOperation::Insert, RowOperation::Delete, RowOperation::Tombstone];
        let present_effects = all_effects.into_iter().filter(|effect| self.effects.contains(effect));
        let stale_numbers = map_join(present_effects, " UNION ", |effect| {
            let incoming = self.build_incoming_relation(&[effect]);
            let condition = format!("{}{}", self.build_match_condition(effect), build_replaceable_filter(self.plan));
            let deleted = map_join(DELETE_OPERATIONS, "", |delete| {
                format!(" UNION {}", self.build_deleted_query(&incoming, delete, ">"))
            });
            format!("SELECT s.n FROM {incoming} JOIN {target} t ON {condition} AND {is_applied}{deleted}")
        });
        // Offsets order a partition's messages, and timestamps order the partitions.
        let incoming = self.build_incoming_relation(&all_effects);
        format!(
            "SELECT n, dense_rank() OVER (ORDER BY {keys}), \
             coalesce(max(ts) OVER (PARTITION BY {keys}, mk ORDER BY clock, p, o), now())::text \
             FROM (SELECT *, max(ts) OVER (PARTITION BY p ORDER BY o) AS clock FROM {incoming}) s \
             WHERE NOT EXISTS (SELECT 1 FROM ({stale_numbers}) stale WHERE stale.n = s.n) ORDER BY clock, p, o"
        )
    }

    /// Returns a condition that a message with `effect` is about the row `t`.
    fn build_match_condition(&self, effect: RowOperation) -> String {
        match effect {
            RowOperation::Tombstone => format!("{} = s.mk", self.qualify_column(Key)),
            _ => self.join_key_columns(" AND ", |alias, name| format!("t.{name} = s.{alias}")),
        }
    }

    fn build_supersedes_row_condition(&self, operator: &str) -> String {
        let same_name_condition = format!("{} = {}", self.qualify_column(Topic), self.quote_topic());
        let same_topic_condition = if self.checkpoint.is_topic_recreated { "false" } else { &same_name_condition };
        build_supersedes_condition(
            same_topic_condition,
            [Timestamp, Partition, Offset].map(|column| self.qualify_column(column)),
            operator,
        )
    }

    /// Returns a query for the numbers of the `incoming` messages that do not supersede a recorded `delete` of their key.
    fn build_deleted_query(&self, incoming: &str, delete: RowOperation, operator: &str) -> String {
        let position = ["d.\"timestamp\"", "d.\"partition\"", "d.\"offset\""].map(String::from);
        let supersedes_delete = build_supersedes_condition(&self.build_topic_condition(), position, operator);
        let hash = self.build_deleted_key_hash(delete);
        format!(
            "SELECT s.n FROM {incoming} JOIN {} d ON d.key = {hash} AND NOT {supersedes_delete}",
            self.deleted_keys_table
        )
    }

    fn quote_topic(&self) -> String {
        quote_literal(self.plan.load.table.get_subscription().map_or("", |subscription| &subscription.topic.name))
    }

    fn qualify_column(&self, metadata_column: MetadataColumn) -> String {
        format!("t.{}", quote_identifier(self.plan.load.table.get_metadata_column_name(metadata_column)))
    }

    /// Joins the results of `format_key` for each key column's alias (`k0`, `k1`, ...) and its name in the target.
    fn join_key_columns(&self, separator: &str, format_key: impl Fn(&str, &str) -> String) -> String {
        map_join(self.key.iter().enumerate(), separator, |(key_index, column_index)| {
            format_key(&format!("k{key_index}"), &quote_identifier(&self.detail.columns[*column_index].0))
        })
    }

    /// Returns the relation `s` of the incoming messages that have any of `effects`.
    fn build_incoming_relation(&self, effects: &[RowOperation]) -> String {
        let keys = (0..self.key.len()).map(|key_index| format!("k{key_index}"));
        let names: Vec<_> = ["ts".to_owned(), "mk".to_owned()].into_iter().chain(keys).collect();
        let cast_columns = map_join(names.iter().zip(&self.column_indexes), ", ", |(name, column_index)| {
            // A tombstone's key columns are NULL, which a domain type might reject.
            format!("CASE WHEN {name} IS NOT NULL THEN {name}::{} END AS {name}", self.detail.columns[*column_index].1)
        });
        format!(
            "(SELECT n, p, o, {cast_columns} FROM unnest({}) WITH ORDINALITY u(effect, p, o, {}, n) WHERE effect IN ({})) s",
            map_join(1..=3 + names.len(), ", ", |number| format!("${number}")),
            names.join(", "),
            map_join(effects, ", ", |effect| (*effect as i32).to_string())
        )
    }

    fn list_arrays(&self) -> Vec<(&(dyn ToSql + Sync), Type)> {
        let mut arrays: Vec<(&(dyn ToSql + Sync), Type)> = vec![
            (&self.effect_codes, Type::INT4_ARRAY),
            (&self.partitions, Type::INT4_ARRAY),
            (&self.offsets, Type::INT8_ARRAY),
        ];
        arrays.extend(self.text_arrays.iter().map(|text_array| (text_array as _, Type::TEXT_ARRAY)));
        arrays
    }

    async fn query_with_arrays(&self, sql: &str) -> ServerResult<Vec<Row>> {
        self.client.inner.query_typed(sql, &self.list_arrays()).await
    }

    async fn execute_with_arrays(&self, sql: &str) -> ServerResult<u64> {
        self.client.inner.execute_typed(sql, &self.list_arrays()).await
    }

    /// Deletes the target rows that `condition` matches to an incoming message with `effect`.
    async fn delete_matching_rows(&self, effect: RowOperation, condition: &str) -> ServerResult<u64> {
        if !self.effects.contains(&effect) {
            return Ok(0);
        }
        let incoming = self.build_incoming_relation(&[effect]);
        let removal =
            RowRemoval { plan: self.plan, detail: self.detail, cause: RemovalCause::Superseded, time: String::new() };
        self.execute_with_arrays(&removal.build_sql(Some(&incoming), condition)).await
    }

    async fn tune_planner(&self) -> ServerResult<()> {
        let settings_sql = build_join_settings_sql(self.client, self.detail, self.effects.len());
        if settings_sql.is_empty() { Ok(()) } else { self.client.try_query(&settings_sql).await.map(drop) }
    }

    /// Deletes the rows that were loaded earlier from the same messages.
    async fn delete_replayed_rows(&self) -> ServerResult<u64> {
        let [topic, partition, offset, time] =
            [Topic, Partition, Offset, Timestamp].map(|column| self.qualify_column(column));
        let mut condition = format!("{topic} = {} AND {partition} = s.p AND {offset} = s.o", self.quote_topic());
        if self.checkpoint.is_topic_recreated {
            condition += &format!(" AND {time} IS NOT DISTINCT FROM s.ts");
        }
        self.tune_planner().await?;
        self.delete_matching_rows(RowOperation::Insert, &condition).await
    }

    /// Deletes rows older than an incoming message. Returns the sorted, 1-based numbers of each key's newest message.
    async fn delete_superseded_rows(&self, removed: &mut RemovedRowCounts) -> ServerResult<Vec<i64>> {
        let same_key_condition = self.build_match_condition(RowOperation::Insert);
        let supersedes_row = self.build_supersedes_row_condition(">=");
        self.tune_planner().await?;
        self.record_deleted_keys().await?;
        let tombstone_condition =
            format!("{} AND {supersedes_row}", self.build_match_condition(RowOperation::Tombstone));
        let key_condition = format!("{same_key_condition} AND {supersedes_row}");
        removed.deleted += self.delete_matching_rows(RowOperation::Delete, &key_condition).await?
            + self.delete_matching_rows(RowOperation::Tombstone, &tombstone_condition).await?;
        removed.overwritten += self.delete_matching_rows(RowOperation::Insert, &key_condition).await?;

        // Superseded messages are found by inner joins, since an anti-join would hash the whole target.
        let incoming = self.build_incoming_relation(&[RowOperation::Insert]);
        let keys = self.join_key_columns(", ", |alias, _| alias.to_owned());
        let except_deleted_sql = map_join(DELETE_OPERATIONS, "", |delete| {
            format!(" EXCEPT {}", self.build_deleted_query(&incoming, delete, ">="))
        });
        let query = format!(
            "SELECT n FROM (SELECT DISTINCT ON ({keys}) n FROM (SELECT DISTINCT ON ({keys}, p) * FROM {incoming} ORDER BY {keys}, p, o DESC) a \
             ORDER BY {keys}, ts DESC NULLS LAST, p DESC) b EXCEPT SELECT s.n FROM {incoming} JOIN {} t ON {same_key_condition}{except_deleted_sql} ORDER BY 1",
            self.detail.target.name.to_sql()
        );
        Ok(self.query_with_arrays(&query).await?.iter().map(|row| row.get(0)).collect())
    }

    fn build_topic_condition(&self) -> String {
        format!("d.topic_id = {}", quote_literal(&self.checkpoint.topic_id))
    }

    fn build_deleted_key_hash(&self, effect: RowOperation) -> String {
        let columns = self.key.iter().enumerate().map(|(key_index, column)| {
            let column = &self.plan.target.columns[*column].column;
            (Some((&*column.name, &column.data_type)), format!("s.k{key_index}"))
        });
        let key = if effect == RowOperation::Tombstone { vec![(None, "s.mk".to_owned())] } else { columns.collect() };
        build_deleted_key_sql(&self.detail.target.get_ledger_key(), &key)
    }

    async fn record_deleted_keys(&self) -> ServerResult<()> {
        for effect in DELETE_OPERATIONS.into_iter().filter(|effect| self.effects.contains(effect)) {
            let deleted_keys_table = &self.deleted_keys_table;
            let hash = self.build_deleted_key_hash(effect);
            let incoming = self.build_incoming_relation(&[effect]);
            let insert_sql = format!(
                "INSERT INTO {deleted_keys_table} (key, target, topic_id, \"partition\", \"offset\", \"timestamp\") \
                 SELECT {hash}, {}, {}, p, o, ts FROM {incoming} WHERE n NOT IN (SELECT s.n FROM {incoming} \
                 JOIN {deleted_keys_table} d ON d.key = {hash} AND {} AND d.\"partition\" = s.p AND d.\"offset\" = s.o)",
                quote_literal(&self.detail.target.get_ledger_key()),
                quote_literal(&self.checkpoint.topic_id),
                self.build_topic_condition()
            );
            self.execute_with_arrays(&insert_sql).await?;
        }
        Ok(())
    }
}

/// Returns a condition that the incoming message compares by `operator` to `time`, `partition` and `offset`. Offsets
/// are comparable only if `same_topic_condition` holds.
fn build_supersedes_condition(
    same_topic_condition: &str,
    [time, partition, offset]: [String; 3],
    operator: &str,
) -> String {
    format!(
        "(CASE WHEN {same_topic_condition} AND {partition} = s.p THEN s.o {operator} {offset} \
         ELSE (s.ts, s.p, s.o) {operator} ({time}, {partition}, {offset}) END IS NOT FALSE)"
    )
}
