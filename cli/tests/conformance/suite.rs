//! The conformance tests that every source and sink must pass against real servers. A connector registers with
//! [`conformance!`].

use std::collections::BTreeMap;
use std::ops::Range;

use arrow_array::cast::AsArray;
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use tailrace_codec::convert::Converter;
use tailrace_config::{Job, JobExpansion};
use tailrace_connector_api::{PlanContext, PublishInput, PublishRequest, RowBatchStream, RowStream, Sink, Source};
use tailrace_model::{Attempt, Consistency, ErrorKind, Load, LoadOutcome, Plan, Result, TableSpec, ids};

/// A server under test, as a source. Its tables have one integer column, which is their key.
#[async_trait]
pub trait SourceFixture: Sync {
    async fn connect_source(&self) -> Box<dyn Source>;
    /// Inserts a row for each of `ids`, creating `table` if necessary. Returns the table's name for `from`.
    async fn insert_rows(&self, table: &str, ids: Range<u32>) -> String;
}

/// A server under test, as a sink.
#[async_trait]
pub trait SinkFixture: Sync {
    async fn connect_sink(&self) -> Box<dyn Sink>;
}

/// Generates a module of tests that load from a [`SourceFixture`] into a [`SinkFixture`]. They need servers, so they
/// are `#[ignore]`d.
macro_rules! conformance {
    ($module:ident, $source:expr, $target:expr) => {
        conformance!($module, $source, $target, splits_cover_the_table_once, split_writes_are_idempotent_and_invisible_until_published,
            only_one_concurrent_plan_publishes, publish_requires_every_split, aborted_load_cannot_publish);
    };
    ($module:ident, $source:expr, $target:expr, $($check:ident),+) => {
        mod $module {
            use super::*;
            #[tokio::test]
            #[ignore = "needs real servers; scripts/test starts them"]
            async fn a_stream_batch_commits_once_with_its_offsets() {
                $crate::stream::check_batch_commits_once(&$target).await;
            }
            $(
                #[tokio::test]
                #[ignore = "needs real servers; scripts/test starts them"]
                async fn $check() {
                    $crate::suite::ConformanceTest::new(&$source, &$target).await.$check().await;
                }
            )+
        }
    };
}

const ROW_COUNT: u32 = 2000;

pub struct ConformanceTest<'a> {
    source_fixture: &'a dyn SourceFixture,
    sink_fixture: &'a dyn SinkFixture,
    table: String,
    source_name: String,
    target_name: String,
}

pub async fn collect_ids(row_batches: RowBatchStream) -> Vec<u32> {
    let row_batches: Vec<_> = row_batches.try_collect().await.unwrap();
    row_batches
        .iter()
        .flat_map(|row_batch| row_batch.batch.column(0).as_string_view())
        .map(|id| id.unwrap().parse().unwrap())
        .collect()
}

pub fn build_load(table: TableSpec) -> Load {
    Load {
        run_id: ids::generate_random_hex(6),
        job_name: None,
        fingerprint: String::new(),
        adopt: false,
        full_refresh: false,
        reread: None,
        follow: false,
        offsets: None,
        table,
    }
}

/// One attempt at a load, planned.
struct PlannedLoad {
    source: Box<dyn Source>,
    sink: Box<dyn Sink>,
    plan: Plan,
}

impl PlannedLoad {
    async fn read_split(&mut self, split: usize) -> RowStream {
        let batches = self.source.read_split(&self.plan.source, split, &Default::default()).await.unwrap();
        let converter = Converter::new(&self.plan);
        RowStream { batches: batches.map(move |batch| converter.convert(batch?)).boxed(), meter: Default::default() }
    }

    async fn write_splits(&mut self, splits: Range<usize>) -> u64 {
        let mut written_row_count = 0;
        for split in splits {
            let rows = self.read_split(split).await;
            written_row_count += self.sink.write_split(&self.plan, split, rows, Attempt::default()).await.unwrap().rows;
        }
        written_row_count
    }

    async fn write_all_splits(&mut self) -> u64 {
        self.write_splits(0..self.plan.source.splits.len()).await
    }

    async fn publish(&mut self) -> Result<LoadOutcome> {
        let requests = vec![PublishRequest { plan: &self.plan, input: PublishInput::Staged }];
        Ok(self.sink.as_table_sink()?.publish(requests, None, Attempt::default()).await?.remove(0)?.outcome)
    }
}

impl<'a> ConformanceTest<'a> {
    pub async fn new(source_fixture: &'a dyn SourceFixture, sink_fixture: &'a dyn SinkFixture) -> Self {
        let table = format!("t{}", ids::generate_random_hex(6));
        let source_name = source_fixture.insert_rows(&table, 0..ROW_COUNT).await;
        Self { source_fixture, sink_fixture, source_name, target_name: format!("{table}_copy"), table }
    }

    /// Uses `mode: append`, so that a repeated write produces duplicate rows.
    fn build_table_spec(&self) -> TableSpec {
        let entry = format!(
            "{{from: '{}', into: {}, mode: append, split_rows: {}}}",
            self.source_name,
            self.target_name,
            ROW_COUNT / 4
        );
        let job = Job::parse(&format!("{{source: a, target: b, tables: [{entry}]}}")).unwrap();
        JobExpansion::new(&job, &BTreeMap::new()).unwrap().select_tables(&[]).unwrap().remove(0).0
    }

    async fn plan_load(&self) -> PlannedLoad {
        let load = build_load(self.build_table_spec());
        let mut source = self.source_fixture.connect_source().await;
        let mut sink = self.sink_fixture.connect_sink().await;
        let attempt = Attempt::default();
        sink.as_table_sink().unwrap().register_run(&load).await.unwrap();
        let state =
            sink.as_table_sink().unwrap().read_target_state(&load, &source.get_server_id(), attempt).await.unwrap();
        let context = PlanContext { position: state.position.as_ref(), ..PlanContext::default() };
        let source_plan = source.plan_read(&load.table, context).await.unwrap();
        let target = sink.plan_write(&load, &state, &source_plan, attempt.retry_options).await.unwrap();
        let plan = Plan { load, plan_id: ids::generate_random_hex(8), source: source_plan, target };
        assert!(plan.target.is_staged && plan.source.splits.len() > 1);
        sink.as_table_sink().unwrap().prepare(&plan).await.unwrap();
        PlannedLoad { source, sink, plan }
    }

    async fn assert_copied(&self, row_count: u32) {
        let mut sink = self.sink_fixture.connect_sink().await;
        let mut ids = match sink.as_verifier().unwrap().scan(&self.build_table_spec()).await {
            Ok((_, row_batches)) => collect_ids(row_batches).await,
            Err(error) if error.code == Some(tailrace_model::Code::UnknownTable) => Vec::new(),
            Err(error) => panic!("{error}"),
        };
        ids.sort_unstable();
        assert_eq!(ids, Vec::from_iter(0..row_count));
    }

    pub async fn splits_cover_the_table_once(self) {
        let PlannedLoad { source: mut first, plan, .. } = self.plan_load().await;
        let mut second = self.source_fixture.connect_source().await;
        self.source_fixture.insert_rows(&self.table, ROW_COUNT..ROW_COUNT + 100).await;
        let is_snapshot = plan.source.consistency == Consistency::Snapshot;
        if is_snapshot {
            second.import_snapshot(&plan.source, first.get_snapshot_id().await.as_slice()).await.unwrap();
        }
        let mut ids = Vec::<u32>::new();
        for split in 0..plan.source.splits.len() {
            let reader = if split % 2 == 0 { &mut first } else { &mut second };
            ids.extend(collect_ids(reader.read_split(&plan.source, split, &Default::default()).await.unwrap()).await);
        }
        ids.sort_unstable();
        assert_eq!(ids, Vec::from_iter(0..if is_snapshot { ROW_COUNT } else { ROW_COUNT + 100 }));
    }

    pub async fn split_writes_are_idempotent_and_invisible_until_published(self) {
        let mut load = self.plan_load().await;
        assert_eq!(load.sink.as_table_sink().unwrap().find_split_commit(&load.plan, 0).await.unwrap(), None);
        assert_eq!([load.write_all_splits().await, load.write_all_splits().await], [u64::from(ROW_COUNT); 2]);
        self.assert_copied(0).await;
        let outcome = Some(load.publish().await.unwrap());
        assert_eq!(load.publish().await.unwrap_err().kind, ErrorKind::Conflict);
        let sink = load.sink.as_table_sink().unwrap();
        assert_eq!(sink.abort_load(&load.plan.load, Attempt::default()).await.unwrap(), outcome);
        self.assert_copied(ROW_COUNT).await;
    }

    pub async fn only_one_concurrent_plan_publishes(self) {
        let mut winner = self.plan_load().await;
        let mut loser = self.plan_load().await;
        winner.write_all_splits().await;
        loser.write_all_splits().await;
        winner.publish().await.unwrap();
        assert_eq!(loser.publish().await.unwrap_err().kind, ErrorKind::Conflict);
        self.assert_copied(ROW_COUNT).await;
    }

    pub async fn publish_requires_every_split(self) {
        let mut load = self.plan_load().await;
        load.write_splits(1..load.plan.source.splits.len()).await;
        assert!(load.publish().await.is_err());
        self.assert_copied(0).await;
    }

    pub async fn aborted_load_cannot_publish(self) {
        let mut load = self.plan_load().await;
        let mut other = self.sink_fixture.connect_sink().await;
        load.write_all_splits().await;
        assert_eq!(other.as_table_sink().unwrap().abort_load(&load.plan.load, Attempt::default()).await.unwrap(), None);
        assert_eq!(load.publish().await.unwrap_err().kind, ErrorKind::Conflict);
        let state = other.as_table_sink().unwrap().read_target_state(&load.plan.load, "", Attempt::default()).await;
        assert!(state.is_err());
        self.assert_copied(0).await;
    }
}
