//! An executor's source and target connections, opened on first use and reopened after they break.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tailrace_config::{Connection, ConnectionSettings};
use tailrace_connector_api::{Connector, LogSource, Session, Sink, Source, StreamSink, TableSink, TopicSource};
use tailrace_model::{Error, Plan, Result, Route, SubscriptionSet, map_join};

use crate::WorkerConfig;
use crate::capture::LogConsumer;
use crate::topic::ConsumerState;

/// A session is dropped if closing takes longer, since the scheduler reclaims no executor while another is closing.
const CLOSE_TIMEOUT: Duration = Duration::from_mins(1);

pub struct ExecutorSessions {
    pub source: LazySession<dyn Source>,
    /// The additional connections of a parallel read, which are closed after each task.
    pub extra_sources: Vec<LazySession<dyn Source>>,
    /// The source connection, when it is read as topics.
    pub topics: LazySession<dyn TopicSource>,
    pub sink: LazySession<dyn Sink>,
    /// The staged plan of the executor's last task.
    pub plan: Option<Arc<Plan>>,
    /// Whether the source session holds the snapshot of `plan`.
    pub holds_snapshot: bool,
    /// The tables of the executor's last batch.
    pub subscriptions: Option<Arc<SubscriptionSet>>,
    pub consumer_state: ConsumerState,
    pub log_consumer: Option<Box<LogConsumer>>,
}

pub struct LazySession<S: ?Sized> {
    config: Arc<WorkerConfig>,
    worker_id: String,
    connection_name: Option<String>,
    /// The open session and its id, which starts with `worker_id`.
    session: Option<(Box<S>, String)>,
    /// The ids of the workers and sessions that this session must still evict.
    pending_evictions: Vec<String>,
    broken_ids: Vec<String>,
}

impl ExecutorSessions {
    pub fn new(config: Arc<WorkerConfig>, worker_id: String, route: Route) -> Self {
        let source = LazySession::new(config.clone(), worker_id.clone(), route.source.clone());
        let topics = LazySession::new(config.clone(), worker_id.clone(), route.source);
        let sink = LazySession::new(config, worker_id, route.target);
        Self {
            source,
            extra_sources: Vec::new(),
            topics,
            sink,
            plan: None,
            holds_snapshot: false,
            subscriptions: None,
            consumer_state: ConsumerState::default(),
            log_consumer: None,
        }
    }

    /// Call before each task.
    pub async fn prepare_for_task(&mut self, evicted_ids: &[String]) {
        self.source.prepare_for_task(evicted_ids).await;
        self.sink.prepare_for_task(evicted_ids).await;
        self.holds_snapshot &= self.source.session.is_some();
    }

    pub async fn get_source_and_sink(&mut self) -> Result<(&mut dyn Source, &mut dyn Sink)> {
        let (source, sink) = futures::join!(self.source.get(), self.sink.get());
        Ok((source?, sink?))
    }

    pub async fn get_log_source(&mut self) -> Result<&mut dyn LogSource> {
        self.source.get().await?.as_log_source()
    }

    pub async fn get_table_sink(&mut self) -> Result<&mut dyn TableSink> {
        self.sink.get().await?.as_table_sink()
    }

    pub async fn get_stream_sink(&mut self) -> Result<&mut dyn StreamSink> {
        self.sink.get().await?.as_stream_sink()
    }

    /// Call after each task. Returns the id of the snapshot that the executor still holds.
    pub async fn retain_or_release_snapshot(&mut self) -> Option<String> {
        self.prepare_for_task(&[]).await;
        let (source, _) = self.source.session.as_mut()?;
        let snapshot = if self.holds_snapshot { source.get_snapshot_id().await } else { None };
        self.holds_snapshot = snapshot.is_some();
        if !self.holds_snapshot && source.release_snapshot().await.is_err() {
            self.source.close().await;
        }
        snapshot
    }

    pub async fn close(&mut self) {
        self.holds_snapshot = false;
        self.log_consumer = None;
        self.close_extra_sources().await;
        futures::join!(self.source.close(), self.topics.close(), self.sink.close());
    }

    pub async fn close_extra_sources(&mut self) {
        futures::future::join_all(self.extra_sources.iter_mut().map(LazySession::close)).await;
        self.source.broken_ids.extend(self.extra_sources.drain(..).flat_map(|session| session.broken_ids));
    }

    pub fn take_broken_ids(&mut self) -> Vec<String> {
        self.source.broken_ids.drain(..).chain(self.sink.broken_ids.drain(..)).collect()
    }

    pub fn get_stall_timeout(&self) -> Duration {
        let connections = [self.source.get_connection(), self.sink.get_connection()];
        let timeouts = connections.into_iter().flatten().map(|connection| connection.settings.stall_timeout);
        timeouts.min().unwrap_or(ConnectionSettings::default().stall_timeout)
    }

    /// Returns the lower `max_rows_per_second` of the two connections, and whether it is the source's.
    pub fn get_rate_limit(&self) -> Option<(u64, bool)> {
        let rate = |connection: Result<Connection>| connection.ok()?.settings.get_limits().max_rows_per_second;
        let rates = [(self.source.get_connection(), true), (self.sink.get_connection(), false)];
        rates.into_iter().filter_map(|(connection, is_source)| Some((rate(connection)?, is_source))).min()
    }
}

impl<S: Session + ?Sized> LazySession<S> {
    fn new(config: Arc<WorkerConfig>, worker_id: String, connection_name: Option<String>) -> Self {
        Self { config, worker_id, connection_name, session: None, pending_evictions: vec![], broken_ids: vec![] }
    }

    /// Returns another, unopened session of the same connection.
    pub fn create_sibling(&self) -> Self {
        Self::new(self.config.clone(), self.worker_id.clone(), self.connection_name.clone())
    }

    pub fn get_connection(&self) -> Result<Connection> {
        self.config.connections.get(self.connection_name.as_deref().unwrap_or_default())
    }

    async fn prepare_for_task(&mut self, evicted_ids: &[String]) {
        self.pending_evictions.extend_from_slice(evicted_ids);
        if self.session.as_ref().is_some_and(|(session, _)| session.is_broken()) {
            self.close().await;
        }
    }

    pub async fn close(&mut self) {
        if let Some((session, session_id)) = self.session.take() {
            self.broken_ids.extend(session.is_broken().then_some(session_id));
            let _ = tokio::time::timeout(CLOSE_TIMEOUT, session.close()).await;
        }
    }

    /// Returns the session after applying the pending evictions. Calls `connect` with a new id if none is open.
    async fn get_or_connect(
        &mut self,
        connect: impl AsyncFnOnce(&dyn Connector, &Connection, &str) -> Result<Box<S>>,
    ) -> Result<&mut S> {
        static SESSION_COUNT: AtomicU32 = AtomicU32::new(0);
        if self.session.is_none() {
            let session_number = SESSION_COUNT.fetch_add(1, Ordering::Relaxed) % 0x10_0000;
            let session_id = format!("{}{session_number:05x}", self.worker_id);
            let connection = self.get_connection()?;
            let scheme = connection.address.scheme.as_str();
            let Some(connector) = self.config.connectors.get(scheme) else {
                let supported = map_join(self.config.connectors.keys(), ", ", |scheme| format!("{scheme}://"));
                let message = format!("{scheme}:// is not a known kind of connection; use one of: {supported}");
                return Err(Error::usage(message).with_connection(&connection.name));
            };
            self.session = Some((connect(&**connector, &connection, &session_id).await?, session_id));
        }
        let (session, _) = self.session.as_mut().expect("the session has been opened");
        if !self.pending_evictions.is_empty() {
            session.evict_sessions(&self.pending_evictions).await?;
            self.pending_evictions.clear();
        }
        Ok(&mut **session)
    }
}

impl LazySession<dyn Source> {
    pub async fn get(&mut self) -> Result<&mut dyn Source> {
        let session =
            self.get_or_connect(async |connector, config, id| connector.connect_source(config, id).await).await?;
        Ok(session)
    }
}

impl LazySession<dyn TopicSource> {
    pub async fn get(&mut self) -> Result<&mut dyn TopicSource> {
        let session =
            self.get_or_connect(async |connector, config, _| connector.connect_topic_source(config).await).await?;
        Ok(session)
    }
}

impl LazySession<dyn Sink> {
    pub async fn get(&mut self) -> Result<&mut dyn Sink> {
        let session =
            self.get_or_connect(async |connector, config, id| connector.connect_sink(config, id).await).await?;
        Ok(session)
    }
}
