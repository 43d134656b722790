//! PostgreSQL's strategies for the SQL planner: one shared snapshot, `xmin` scans, and splits by row address.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use async_trait::async_trait;
use encoding_rs::Encoding;
use tailrace_connector_api::PlanContext;
use tailrace_model::{Code, DataType, Error, LoadPath, Result, SelectList, SourcePlan, TableSpec};
use tailrace_sql_source::planner::Driver;
use tailrace_sql_source::{
    CursorContext, CursorObservation, CursorWindow, Dialect, RowVersionFilter, Selection, build_where_clause,
};

use super::relation::PostgresRelation;
use super::{PostgresDialect, PostgresSource, SourceDetail, cursor, snapshot, splits};
use crate::greenplum::segments::LARGE_LOAD_BYTES;
use crate::source::snapshot::SnapshotInfo;

pub struct OpenedRelation {
    pub relation: PostgresRelation,
    pub snapshot_info: SnapshotInfo,
    tracker: Option<cursor::CursorTracker>,
    encoding: Option<String>,
}

impl std::ops::Deref for OpenedRelation {
    type Target = tailrace_sql_source::relation::Relation;

    fn deref(&self) -> &Self::Target {
        &self.relation
    }
}

#[async_trait]
impl Driver for PostgresSource {
    type Opened = OpenedRelation;

    fn dialect(&self) -> Arc<dyn Dialect> {
        Arc::new(PostgresDialect)
    }

    async fn open(&mut self, table: &TableSpec, notes: &mut Vec<String>) -> Result<OpenedRelation> {
        let log_snapshot = self.log_snapshot.take();
        self.prepare_transaction().await?;
        let client = &self.client;
        let encoding = self.check_encoding(table)?;
        let started_at = Instant::now();
        let tracker = cursor::CursorTracker::observe_cursor(client, table).await.map_err(|error| match &encoding {
            Some(_) if error.code == Some(Code::InvalidEncoding) => {
                Error::permanent("with `encoding`, the values of `cursor` must be ASCII; choose another column")
            }
            _ => error,
        })?;
        let (relation, snapshot_info) = match log_snapshot {
            None => snapshot::take_table_snapshot(client, table).await?,
            Some(exported) => {
                let imported = snapshot::import_log_snapshot(client, table, &exported.id).await;
                exported.connection.close().await;
                imported?
            }
        };
        notes.extend(client.describe_queue_wait(started_at).await?);
        Ok(OpenedRelation { relation, snapshot_info, tracker, encoding })
    }

    async fn select(&mut self, opened: &OpenedRelation, table: &TableSpec) -> Result<Selection> {
        opened.relation.build_selection(&self.client, table).await
    }

    async fn query_values(&mut self, query: &str, _: &DataType) -> Result<Vec<String>> {
        self.client.query_column(query).await
    }

    async fn open_window(&mut self, opened: &OpenedRelation, context: &CursorContext<'_>) -> Result<CursorWindow> {
        let finds_backdated = context.table.config.find_backdated != Some(false);
        let (version, storage) = opened.relation.read_version(&self.client, finds_backdated).await?;
        CursorWindow::new(context, &self.identity.database_id, version, &storage)
    }

    async fn detect_changes(
        &mut self,
        opened: &OpenedRelation,
        context: &CursorContext<'_>,
        window: &mut CursorWindow,
        notes: &mut Vec<String>,
    ) -> Result<(CursorObservation, RowVersionFilter)> {
        let tracker = opened.tracker.clone().expect("a table with a cursor has a tracker");
        tracker.detect_changes(&self.client, opened, context.table, context.cursor, window, notes).await
    }

    async fn compute_digest(
        &mut self,
        opened: &OpenedRelation,
        selection: &Selection,
        condition: &str,
    ) -> Result<Option<String>> {
        if opened.relation.has_heap_system_columns {
            return Ok(None);
        }
        let filter = build_where_clause([selection.filter.clone(), Some(condition.to_owned())]);
        let rows = format!("(SELECT {} FROM {}{filter}) AS q", selection.select_list, opened.from_clause);
        let hash = crate::checksums::build_portable_hash("ROW(q.*)::text");
        Ok(self.client.query_column(&format!("SELECT concat(count(*), ' ', sum({hash})) FROM {rows}")).await?.pop())
    }

    async fn split(
        &mut self,
        opened: OpenedRelation,
        table: &TableSpec,
        context: PlanContext<'_>,
        selection: Selection,
        notes: &mut Vec<String>,
    ) -> Result<SourcePlan> {
        let OpenedRelation { relation, snapshot_info, encoding, .. } = opened;
        let client = &self.client;
        let mut detail = SourceDetail {
            query: tailrace_sql_source::ReadQuery::new(&selection, &relation),
            read_path: table.config.read_path.unwrap_or_default(),
            copy_table_clause: (relation.is_plain_table && selection.is_plain_columns && selection.filter.is_none())
                .then(|| format!("{} ({})", relation.from_clause, selection.select_list)),
            allow_row_security: table.config.allow_row_security == Some(true),
            snapshot_time: SystemTime::now(),
            partition_count: relation.leaves.len(),
            encoding,
        };
        let estimate = snapshot::lock_and_estimate(client, &detail.query.build_sql("")).await;
        let estimate = estimate.map_err(|error| error.with_key_context("where", &table.config.filter))?;
        if !relation.is_locked_before_snapshot {
            snapshot::check_not_rewritten(client).await?;
        }
        let splits::SplitPlan { splits, is_parallel_read, consistency, estimate, common_condition } =
            splits::plan_splits(self, table, &relation, &selection, estimate, context, notes).await?;
        detail.query.filter = tailrace_sql_source::combine_conditions([detail.query.filter, common_condition]);
        if detail.read_path == LoadPath::Segments && !client.is_greenplum {
            let message = "`read_path: segments` needs Greenplum, and this source is PostgreSQL; use `auto`";
            return Err(Error::permanent(message));
        }
        let should_push = client.is_greenplum && estimate.byte_count >= LARGE_LOAD_BYTES as u64;
        if detail.read_path == LoadPath::Auto && (!should_push || detail.encoding.is_some()) {
            detail.read_path = LoadPath::Copy;
        }
        Ok(SourcePlan {
            splits,
            is_parallel_read,
            consistency,
            expected_rows: estimate.row_count,
            expected_bytes: estimate.byte_count,
            snapshot_at: snapshot_info.taken_at,
            detail: serde_json::to_string(&detail)?,
            ..selection.into_plan()
        })
    }
}

impl PostgresSource {
    /// Validates the `encoding` key of `table`, and returns the encoding's canonical name.
    fn check_encoding(&self, table: &TableSpec) -> Result<Option<String>> {
        let Some(label) = &table.config.encoding else { return Ok(None) };
        let encoding = Encoding::for_label_no_replacement(label.as_bytes());
        let encoding = encoding.filter(|encoding| encoding.is_single_byte() || *encoding == encoding_rs::UTF_8);
        let server_encoding = &self.client.encoding;
        Err(Error::permanent(match encoding {
            _ if server_encoding != "SQL_ASCII" => {
                format!("`encoding` needs an SQL_ASCII database, and this one is {server_encoding}; remove the key")
            }
            None => format!("`encoding`: \"{label}\" is not a single-byte encoding; write one such as windows-1251"),
            Some(_) if table.config.read_path == Some(LoadPath::Segments) => {
                "`encoding` cannot go with `read_path: segments`; use `auto`".to_owned()
            }
            // The server would compare these constants, which are UTF-8, with its own bytes.
            Some(encoding) if encoding.is_single_byte() && !list_sql_texts(table).all(|sql| sql.is_ascii()) => {
                "with `encoding`, `where`, `query` and `select` must be ASCII; write other text as its bytes, such as convert_from('\\xd2e2', 'SQL_ASCII')"
                    .to_owned()
            }
            Some(encoding) => return Ok(Some(encoding.name().to_owned())),
        }))
    }
}

fn list_sql_texts(table: &TableSpec) -> impl Iterator<Item = &String> {
    let select = if let Some(SelectList::Sql(select_list)) = &table.config.select { Some(select_list) } else { None };
    table.config.filter.iter().chain(&table.config.query).chain(select)
}
