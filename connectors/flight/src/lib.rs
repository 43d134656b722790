//! The worker side of Arrow Flight: a reading client is a sink, and a client's upload is a source.

mod sink;
mod source;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use arrow_array::RecordBatch;
use arrow_flight::encode::FlightDataEncoderBuilder;
use arrow_flight::error::FlightError;
use arrow_flight::{FlightData, Ticket};
use futures::channel::mpsc;
use futures::{FutureExt, StreamExt, TryStreamExt, future, stream};
use tailrace_config::Connection;
use tailrace_connector_api::{Connector, Session, Sink, Source};
use tailrace_model::{Error, Result};
use tailrace_proto::flight::{FlightHandler, FlightMessageStream, SplitTicket};
use tailrace_proto::internal::ReadSplitRequest;
use tailrace_proto::{AuthenticatedClient, Dialer, to_error, to_status};
use tonic::Status;

pub const SCHEME: &str = "flight";
const LEADER_TIMEOUT: Duration = Duration::from_secs(10);

/// `None` marks the end of the split.
type BatchMessage = Result<Option<RecordBatch>>;

/// Connects a Flight client that requests a split to the executor that reads it.
#[derive(Clone)]
pub struct FlightService(Arc<ServiceState>);

struct ServiceState {
    dialer: Dialer,
    url: OnceLock<String>,
    waiting_clients: Mutex<HashMap<SplitTicket, mpsc::Sender<BatchMessage>>>,
}

impl FlightService {
    pub fn new(dialer: Dialer) -> Self {
        Self(Arc::new(ServiceState { dialer, url: OnceLock::new(), waiting_clients: Mutex::default() }))
    }

    /// Sets the worker's Flight URL, which identifies the worker to the leader.
    pub fn set_url(&self, url: String) {
        self.0.url.get_or_init(|| url);
    }

    pub async fn connect_to_leader(&self) -> Result<AuthenticatedClient> {
        self.0.dialer.find_leader(LEADER_TIMEOUT).await
    }

    fn lock_waiting_clients(&self) -> MutexGuard<'_, HashMap<SplitTicket, mpsc::Sender<BatchMessage>>> {
        self.0.waiting_clients.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[tonic::async_trait]
impl FlightHandler for FlightService {
    async fn do_get(&self, ticket: Ticket) -> Result<FlightMessageStream<FlightData>, Status> {
        let ticket: SplitTicket = serde_json::from_slice(&ticket.ticket)
            .map_err(|_| Status::invalid_argument("that is not one of this cluster's tickets"))?;
        let mut leader = self.connect_to_leader().await.map_err(to_status)?;
        let flight_url = self.0.url.get().cloned().unwrap_or_default();
        let request = ReadSplitRequest { run_id: ticket.run_id.clone(), split: ticket.split as u64, flight_url };
        let (sender, messages) = mpsc::channel(2);
        let mut waiting_clients = self.lock_waiting_clients();
        waiting_clients.retain(|_, sender| !sender.is_closed());
        waiting_clients.entry(ticket).or_insert(sender);
        // The executor signals the end of the rows. Only the leader knows why an executor never started or was lost.
        let failure = async move { leader.internal.read_split(request).await.err().map(to_error).map(Err) };
        let truncation_error = Error::transient("the row stream ended before the split was complete");
        let batches = stream::select(messages, failure.into_stream().filter_map(future::ready))
            .chain(stream::iter([Err(truncation_error)]))
            .map(Result::transpose)
            .take_while(|batch| future::ready(batch.is_some()))
            .filter_map(future::ready)
            .map_err(|error| FlightError::from(to_status(error)));
        Ok(FlightDataEncoderBuilder::new().build(batches).map_err(Status::from).boxed())
    }
}

impl Session for FlightService {}

#[tonic::async_trait]
impl Connector for FlightService {
    async fn connect_source(&self, _: &Connection, _id: &str) -> Result<Box<dyn Source>> {
        Ok(Box::new(self.clone()))
    }

    async fn connect_sink(&self, _: &Connection, _id: &str) -> Result<Box<dyn Sink>> {
        Ok(Box::new(self.clone()))
    }
}
