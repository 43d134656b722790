//! Reads a plan's splits over several source connections that share one snapshot, into one stream.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use futures::channel::mpsc;
use futures::{SinkExt, TryStreamExt, future};
use tailrace_connector_api::{PublishInput, PublishRequest, PublishResult, RowBatch, Source, TaskMeter};
use tailrace_model::{Plan, ReaderRequest, Result, RetryOptions, SourcePlan};
use tokio::sync::watch;

use crate::executor::EventSender;
use crate::load::TaskContext;
use crate::sessions::{ExecutorSessions, LazySession};

/// One executor thread cannot decode the rows of more connections than this.
const MAX_EXTRA_READERS: usize = 15;
const GRANT_RENEWAL_INTERVAL: Duration = Duration::from_millis(200);

type BatchSender = mpsc::Sender<Result<RowBatch>>;

struct ParallelRead<'a> {
    plan: &'a SourcePlan,
    meter: &'a std::sync::Arc<TaskMeter>,
    event_sender: &'a EventSender,
    next_split: Cell<usize>,
    completed_count: watch::Sender<usize>,
    /// An extra reader may connect or start a split only while its index is below this.
    granted_count: watch::Sender<u32>,
    /// The indexes of the extra readers that have a connection.
    open_readers: RefCell<BTreeSet<u32>>,
}

impl TaskContext<'_> {
    pub async fn publish_parallel_read(&mut self, plan: &Plan, retry_options: RetryOptions) -> Result<PublishResult> {
        let attempt = self.build_attempt(retry_options);
        let (sender, receiver) = mpsc::channel(0);
        let input = PublishInput::Stream(self.convert_batches(plan, Box::pin(receiver)));
        let ExecutorSessions { source, extra_sources, sink, .. } = &mut *self.sessions;
        let extra_count = MAX_EXTRA_READERS.min(plan.source.splits.len() - 1);
        extra_sources.resize_with(extra_count, || source.create_sibling());
        let source = source.get().await?;
        let sink = sink.get().await?.as_table_sink()?;
        let read = ParallelRead {
            plan: &plan.source,
            meter: self.meter,
            event_sender: self.event_sender,
            next_split: Cell::new(0),
            completed_count: watch::Sender::new(0),
            granted_count: watch::Sender::new(0),
            open_readers: RefCell::default(),
        };
        tokio::select! {
            biased;
            results = sink.publish(vec![PublishRequest { plan, input }], None, attempt) => results?.remove(0),
            never = read.run(source, extra_sources, sender) => match never {},
        }
    }
}

impl ParallelRead<'_> {
    /// `sender` is closed only after every split has been sent, or after an error has.
    async fn run(
        &self,
        source: &mut dyn Source,
        extra_sources: &mut [LazySession<dyn Source>],
        mut sender: BatchSender,
    ) -> std::convert::Infallible {
        let snapshot_ids = Vec::from_iter(source.get_snapshot_id().await);
        let desired_count = extra_sources.len() as u32;
        let extra_readers = (0..).zip(extra_sources.iter_mut());
        let extra_readers =
            extra_readers.map(|(index, session)| self.run_extra_reader(index, session, &snapshot_ids, sender.clone()));
        let readers =
            future::try_join(self.read_splits(source, None, sender.clone()), future::try_join_all(extra_readers));
        let mut completed_count = self.completed_count.subscribe();
        // A reader that is still connecting has no split, so the read does not wait for it.
        let error = tokio::select! {
            Err(error) = readers => Some(error),
            _ = completed_count.wait_for(|count| *count == self.plan.splits.len()) => None,
            never = self.renew_grant(desired_count) => match never {},
        };
        if let Some(error) = error {
            let _ = sender.send(Err(error)).await;
        }
        drop(sender);
        // The publish goes on, with `ANALYZE`, and needs no source connection.
        future::join_all(extra_sources.iter_mut().map(LazySession::close)).await;
        self.event_sender.request_readers(ReaderRequest::default()).await;
        future::pending().await
    }

    async fn renew_grant(&self, desired_count: u32) -> std::convert::Infallible {
        loop {
            let open_count = self.open_readers.borrow().last().map_or(0, |index| index + 1);
            let held_count = open_count.max(*self.granted_count.borrow());
            let granted_count = self.event_sender.request_readers(ReaderRequest { held_count, desired_count }).await;
            self.granted_count.send_replace(granted_count);
            tokio::time::sleep(GRANT_RENEWAL_INTERVAL).await;
        }
    }

    /// Reads splits whenever it is granted. If it cannot start, the other readers take its splits.
    async fn run_extra_reader(
        &self,
        index: u32,
        session: &mut LazySession<dyn Source>,
        snapshot_ids: &[String],
        sender: BatchSender,
    ) -> Result<()> {
        let mut granted_count = self.granted_count.subscribe();
        let mut has_failed = false;
        while !has_failed && granted_count.wait_for(|count| index < *count).await.is_ok() && self.has_pending_splits() {
            self.open_readers.borrow_mut().insert(index);
            match async { session.get().await?.import_snapshot(self.plan, snapshot_ids).await }.await {
                Ok(()) => self.read_splits(session.get().await?, Some(index), sender.clone()).await?,
                Err(error) => {
                    self.meter.add_notes([format!("read over fewer connections than were free: {error}")]);
                    has_failed = true;
                }
            }
            session.close().await;
            self.open_readers.borrow_mut().remove(&index);
        }
        Ok(())
    }

    fn has_pending_splits(&self) -> bool {
        self.next_split.get() < self.plan.splits.len()
    }

    /// `index` is `None` for the executor's own connection, which needs no grant.
    async fn read_splits(&self, source: &mut dyn Source, index: Option<u32>, mut sender: BatchSender) -> Result<()> {
        while self.has_pending_splits() && index.is_none_or(|index| index < *self.granted_count.borrow()) {
            let split = self.next_split.replace(self.next_split.get() + 1);
            let mut batches = source.read_split(self.plan, split, self.meter).await?;
            while let Some(batch) = batches.try_next().await? {
                // The receiver is dropped only by a publish that has failed.
                let _ = sender.send(Ok(batch)).await;
            }
            self.completed_count.send_modify(|count| *count += 1);
        }
        Ok(())
    }
}
