//! The `coordinator` and `worker` commands.

use std::net::SocketAddr;
use std::sync::Arc;

use etcd_client::ConnectOptions;
use tailrace_coordinator::{Coordinator, EtcdConfig};
use tailrace_flight::FlightService;
use tailrace_model::limits::MAX_MESSAGE_BYTES;
use tailrace_model::{Error, ProcessMetrics, Result};
use tailrace_proto::coordinator_server::CoordinatorServer;
use tailrace_proto::flight;
use tailrace_proto::internal::worker_service_server::WorkerServiceServer;
use tailrace_server::{AccessPolicy, MetricsExporter};
use tokio::sync::watch;
use tonic::service::Routes;

use super::listen_for_stop_signals;
use crate::args::{CoordinatorArgs, GlobalArgs, ServerArgs, WorkerArgs};
use crate::security::{build_client_tls, build_server_tls};
use crate::{connectors, files};

const COORDINATOR_PORT: u16 = 7420;

pub async fn run_coordinator(global: &GlobalArgs, args: CoordinatorArgs) -> Result<i32> {
    let identity = args.etcd_cert.as_deref().zip(args.etcd_key.as_deref());
    let url = |url: &String| global.validate_url("--etcd", url, args.etcd_ca.is_some() || identity.is_some());
    let urls: Vec<_> = args.etcd.iter().map(url).collect::<Result<_>>()?;
    let mut options = ConnectOptions::new();
    if urls.iter().any(|url| url.scheme_str() == Some("https")) {
        options = options.with_tls(build_client_tls(&args.etcd_ca, identity)?);
    }
    if let Some(user) = args.etcd_user {
        let missing_password_error = |_| Error::usage("--etcd-user needs TAILRACE_ETCD_PASSWORD");
        options = options.with_user(user, std::env::var("TAILRACE_ETCD_PASSWORD").map_err(missing_password_error)?);
    }
    let endpoints = urls.iter().map(|url| url.to_string()).collect();
    let keep_runs = args.keep_runs.get();
    let etcd = EtcdConfig { endpoints, options, prefix: args.etcd_prefix, lease_ttl: args.lease, keep_runs };

    let coordinator = Coordinator::new(etcd);
    let mut stop = listen_for_stop_signals();
    let routes = Routes::new(CoordinatorServer::new(coordinator.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(WorkerServiceServer::new(coordinator.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(flight::build_server(coordinator.clone()));
    let status_router = tailrace_coordinator::status::build_router(coordinator.clone());
    let routes = Routes::from(routes.into_axum_router().merge(status_router));
    let metrics_source = coordinator.clone();
    let metrics = MetricsExporter { activity: Arc::new(move || metrics_source.get_activity()), is_coordinator: true };
    let address = bind_server(global, &args.server, routes, metrics)?;
    let shutdown = async { stop.recv().await.unwrap_or_default() };
    coordinator.run_election_loop(&address.to_string(), shutdown).await.map(|()| 0)
}

pub async fn run_worker(global: &GlobalArgs, args: WorkerArgs) -> Result<i32> {
    let (activity, receiver) = watch::channel(ProcessMetrics::default());
    let metrics = MetricsExporter { activity: Arc::new(move || receiver.borrow().clone()), is_coordinator: false };
    let dialer = global.build_dialer()?;
    let mut stop = listen_for_stop_signals();
    let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    let flight_service = FlightService::new(dialer.clone());
    let name = args.name.unwrap_or_else(|| format!("{host}-{}", std::process::id()));
    let connections = files::load_connections(global.connections.as_deref())?;
    let routes = Routes::new(flight::build_server(flight_service.clone()));
    let address = bind_server(global, &args.server, routes, metrics)?;
    let host_address = address.ip().is_unspecified().then(|| format!("{host}:{}", address.port()));
    let scheme = if global.get_tls_identity()?.is_some() { "grpc+tls" } else { "grpc" };
    let url = format!("{scheme}://{}", args.advertise.or(host_address).unwrap_or_else(|| address.to_string()));
    flight_service.set_url(url.clone());
    let mut worker = connectors::build_worker(name, connections, &args.work, Some((flight_service, url)), activity)?;

    let (drain, draining) = watch::channel(false);
    let deadline = async {
        stop.recv().await;
        tracing::info!("draining");
        drain.send_replace(true);
        let _ = tokio::time::timeout(args.drain_timeout, stop.recv()).await;
        tracing::warn!("leaving running tasks to the other workers");
    };
    let result = tokio::select! { result = worker.serve_cluster(&dialer, draining) => result, () = deadline => Ok(()) };
    worker.reset_state().await;
    result.map(|()| 0)
}

/// Checks the security options, and serves `routes` in the background.
fn bind_server(global: &GlobalArgs, args: &ServerArgs, routes: Routes, metrics: MetricsExporter) -> Result<SocketAddr> {
    let default_port = if metrics.is_coordinator { COORDINATOR_PORT } else { 0 };
    let address = args.listen.unwrap_or(SocketAddr::from(([127, 0, 0, 1], default_port)));
    let token = global.read_token()?;
    let identity = global.get_tls_identity()?;
    let client_ca = args.tls_client_ca.as_deref();
    let is_unauthenticated = token.is_none() && client_ca.is_none();
    let is_exposed = !address.ip().is_loopback();
    if is_exposed && is_unauthenticated {
        let hint = "set TAILRACE_TOKEN or --token-file, or ask for client certificates with --tls-client-ca";
        return Err(Error::usage(format!("anyone could use a server on {address}; {hint}")));
    }
    if identity.is_none() && (client_ca.is_some() || (is_exposed && !global.no_tls)) {
        let alternative = if client_ca.is_some() { "" } else { ", or --no-tls to go without TLS" };
        return Err(Error::usage(format!("this server on {address} needs --tls-cert and --tls-key{alternative}")));
    }
    let tls = identity.map(|identity| build_server_tls(identity, client_ca)).transpose()?;
    let access = AccessPolicy { is_unauthenticated, token: token.map(Arc::from) };
    tailrace_server::start_server(address, access, tls, routes, metrics)
}
