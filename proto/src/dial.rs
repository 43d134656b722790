//! Finds the leader among several coordinator addresses, any of which may be down, paused or a follower.

use std::error::Error as _;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use tailrace_model::limits::MAX_MESSAGE_BYTES;
use tailrace_model::{Error, ErrorKind, Result, format_error_chain};
use tokio::time::{Instant, sleep, timeout};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

use crate::coordinator_client::CoordinatorClient;
use crate::internal::worker_service_client::WorkerServiceClient;
use crate::{Empty, to_error};

const PING_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// Long enough for an election.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(30);

type Transport = InterceptedService<Channel, BearerTokenInterceptor>;

/// A connection to the leader.
#[derive(Clone)]
pub struct AuthenticatedClient {
    pub coordinator: CoordinatorClient<Transport>,
    pub internal: WorkerServiceClient<Transport>,
}

#[derive(Clone)]
pub struct BearerTokenInterceptor(Option<AsciiMetadataValue>);

impl Interceptor for BearerTokenInterceptor {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(token) = &self.0 {
            request.metadata_mut().insert("authorization", token.clone());
        }
        Ok(request)
    }
}

#[derive(Clone)]
pub struct Dialer {
    endpoints: Vec<Endpoint>,
    interceptor: BearerTokenInterceptor,
}

impl Dialer {
    pub fn new(endpoints: Vec<Endpoint>, token: Option<&str>) -> Result<Self> {
        let header = token.map(|token| format!("Bearer {token}").parse::<AsciiMetadataValue>()).transpose();
        let mut header = header.map_err(|_| Error::usage("the token must be one line of ASCII text"))?;
        header.iter_mut().for_each(|header| header.set_sensitive(true));
        Ok(Self { endpoints, interceptor: BearerTokenInterceptor(header) })
    }

    /// Tries all endpoints concurrently for `connect_timeout`, or at least `ELECTION_TIMEOUT` if a follower responds.
    pub async fn find_leader(&self, connect_timeout: Duration) -> Result<AuthenticatedClient> {
        let started = Instant::now();
        let has_follower = &AtomicBool::new(false);
        let poll_endpoint = async |endpoint: &Endpoint| loop {
            let error = match timeout(PING_TIMEOUT, self.ping(endpoint)).await {
                Ok(Ok(client)) => return Ok(client),
                Ok(Err(error)) => error,
                Err(_) => unreachable_error("the ping timed out"),
            };
            has_follower.fetch_or(error.kind == ErrorKind::Transient, Ordering::Relaxed);
            let election_timeout = if has_follower.load(Ordering::Relaxed) { ELECTION_TIMEOUT } else { Duration::ZERO };
            if error.kind == ErrorKind::Permanent || started.elapsed() > connect_timeout.max(election_timeout) {
                return Err(error.context(endpoint.uri().authority().map_or("", |authority| authority.as_str())));
            }
            sleep(RETRY_INTERVAL).await;
        };
        let mut attempts: FuturesUnordered<_> = self.endpoints.iter().map(poll_endpoint).collect();
        let mut causes = Vec::new();
        while let Some(result) = attempts.next().await {
            match result {
                Err(error) if error.kind != ErrorKind::Permanent => causes.push(error.message),
                result => return result,
            }
        }
        let hint = "check that --coordinator lists every coordinator, and the --tls options";
        Err(unreachable_error(format!("cannot reach a leading coordinator ({}); {hint}", causes.join("; "))))
    }

    async fn ping(&self, endpoint: &Endpoint) -> Result<AuthenticatedClient> {
        let channel = endpoint.connect().await.map_err(|error| unreachable_error(format_error_chain(&error)))?;
        let transport = InterceptedService::new(channel, self.interceptor.clone());
        let mut coordinator = CoordinatorClient::new(transport.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let internal = WorkerServiceClient::new(transport).max_decoding_message_size(MAX_MESSAGE_BYTES);
        match coordinator.ping(Empty {}).await {
            Ok(_) => Ok(AuthenticatedClient { coordinator, internal }),
            // A status with a source error was created by the client, so no coordinator responded.
            Err(status) if status.source().is_some() => Err(to_error(status).with_kind(ErrorKind::Unreachable)),
            Err(status) => Err(to_error(status)),
        }
    }
}

fn unreachable_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unreachable, message)
}
