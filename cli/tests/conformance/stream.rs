//! The contract of [`tailrace_connector_api::stream::StreamSink`].

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use futures::StreamExt;
use tailrace_config::{Job, JobExpansion};
use tailrace_connector_api::{
    Change, ChangeSource, Changes, Message, PublishInput, PublishRequest, Reject, RowStream, Sink, StreamCommit,
};
use tailrace_formats::message::{MessageDecoder, build_source_plan};
use tailrace_ledger::OffsetDelta;
use tailrace_model::{Attempt, ErrorKind, PartitionOffset, Plan, Result, TopicCheckpoint, ids};

use crate::suite::{SinkFixture, build_load, collect_ids};

/// Messages whose `id` is their offset.
struct NumberedMessages(MessageDecoder, Range<i64>);

impl ChangeSource for NumberedMessages {
    fn decode(self: Arc<Self>) -> RowStream {
        let mut builder = self.0.create_builder();
        for offset in self.1.clone() {
            let value = format!(r#"{{"id": {offset}}}"#);
            let message = Message { offset, value: Some(value.as_bytes()), ..Message::default() };
            self.0.add_row(message, &mut builder).unwrap();
        }
        RowStream { batches: futures::stream::iter([builder.finish().map(Into::into)]).boxed(), meter: Arc::default() }
    }

    fn build_reject(&self, change: &Change, _: Option<String>, reason: &str) -> Reject {
        panic!("{change:?} was rejected: {reason}")
    }

    fn check_rejects(&self, reject_count: u64, _: Option<&str>) -> Result<()> {
        assert_eq!(reject_count, 0);
        Ok(())
    }
}

/// Creates a table by publishing no rows, and returns the plan for its batches.
async fn set_up_table(sink: &mut dyn Sink, checkpoint: &TopicCheckpoint) -> Arc<Plan> {
    let entry = format!("{{into: t{}, columns: {{id: integer}}}}", ids::generate_random_hex(6));
    let job = Job::parse(&format!("{{source: a, target: b, topic: events, tables: [{entry}]}}")).unwrap();
    let load = build_load(JobExpansion::new(&job, &BTreeMap::new()).unwrap().select_tables(&[]).unwrap().remove(0).0);
    sink.as_table_sink().unwrap().register_run(&load).await.unwrap();
    for _ in 0..2 {
        let table_sink = sink.as_table_sink().unwrap();
        let state = table_sink.read_target_state(&load, &checkpoint.topic_id, Attempt::default()).await.unwrap();
        let source = build_source_plan(&load.table, Vec::new(), checkpoint).unwrap();
        let target = sink.plan_write(&load, &state, &source, Default::default()).await.unwrap();
        let plan = Plan { load: load.clone(), plan_id: ids::generate_random_hex(8), source, target };
        if plan.target.is_initialized {
            return plan.into();
        }
        let rows = RowStream { batches: futures::stream::empty().boxed(), meter: Arc::default() };
        let requests = vec![PublishRequest { plan: &plan, input: PublishInput::Stream(rows) }];
        sink.as_table_sink().unwrap().publish(requests, None, Attempt::default()).await.unwrap().remove(0).unwrap();
    }
    panic!("the table is not set up after one publish")
}

pub async fn check_batch_commits_once(server: &dyn SinkFixture) {
    let mut sink = server.connect_sink().await;
    let checkpoint = TopicCheckpoint {
        checkpoint_id: ids::generate_random_hex(5),
        topic_id: ids::generate_random_hex(5),
        initial_partition_count: 1,
        ..TopicCheckpoint::default()
    };
    let plan = set_up_table(&mut *sink, &checkpoint).await;
    let build_offset = |next| PartitionOffset { next, high_watermark: next, ..PartitionOffset::default() };
    let mut publish = async |offsets: Range<i64>| {
        let from = (offsets.start > 0).then(|| build_offset(offsets.start));
        let to = build_offset(offsets.end);
        let key = checkpoint.checkpoint_id.as_str().into();
        let changes = Changes {
            message_count: offsets.clone().count(),
            source: Arc::new(NumberedMessages(MessageDecoder::new(&plan)?, offsets)),
            byte_count: 0,
            replayed: Vec::new(),
            deltas: vec![OffsetDelta { key, partition: 0, from, to, is_idempotent: false }],
        };
        let commit = StreamCommit {
            is_atomic: false,
            topic: String::new(),
            topic_id: checkpoint.topic_id.clone(),
            rejects: Vec::new(),
            deltas: Vec::new(),
            avoids_ddl: false,
        };
        let requests = vec![PublishRequest { plan: &plan, input: PublishInput::Changes(changes) }];
        let published = sink.as_table_sink()?.publish(requests, Some(&commit), Attempt::default()).await?.remove(0);
        published.map(|published| published.outcome.commit.rows)
    };
    assert_eq!(publish(0..100).await, Ok(100));
    assert_eq!(publish(0..150).await.unwrap_err().kind, ErrorKind::Conflict);
    assert_eq!(publish(100..150).await, Ok(50));

    let offsets =
        sink.as_stream_sink().unwrap().read_offsets(&checkpoint.topic_id, &[&plan.load.table], &[0]).await.unwrap();
    assert_eq!(offsets[0][&checkpoint.checkpoint_id], build_offset(150));
    let mut loaded = collect_ids(sink.as_verifier().unwrap().scan(&plan.load.table).await.unwrap().1).await;
    loaded.sort_unstable();
    assert_eq!(loaded, Vec::from_iter(0..150));
}
