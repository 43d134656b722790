//! A coordinator's or worker's server: gRPC, health, reflection, metrics and status page, behind one access policy.

mod auth;
mod metrics;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::middleware;
use futures::{StreamExt, TryStreamExt, future};
use rustls::ServerConfig;
use tailrace_model::{Error, Result};
use tokio_rustls::TlsAcceptor;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

pub use auth::AccessPolicy;
pub use metrics::MetricsExporter;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONCURRENT_HANDSHAKES: usize = 1024;

/// Starts the server in a background task, and returns its bound address.
pub fn start_server(
    address: SocketAddr,
    policy: AccessPolicy,
    tls: Option<ServerConfig>,
    routes: Routes,
    metrics: MetricsExporter,
) -> Result<SocketAddr> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(tailrace_proto::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let router = routes
        .add_service(tonic_health::server::health_reporter().1)
        .add_service(reflection().build_v1().expect("the descriptors are generated"))
        .add_service(reflection().build_v1alpha().expect("the descriptors are generated"))
        .into_axum_router()
        .route("/metrics", axum::routing::get(async move || metrics.render()))
        .layer(middleware::from_fn_with_state(policy, auth::authorize_request));

    let bind_error = |error| Error::usage(format!("cannot listen on {address}: {error}; choose another --listen"));
    let sockets = TcpIncoming::bind(address).map_err(bind_error)?.with_nodelay(Some(true));
    let address = sockets.local_addr().map_err(bind_error)?;
    let server = Server::builder().accept_http1(true).add_routes(router.into());
    match tls {
        None => tokio::spawn(server.serve_with_incoming(sockets)),
        Some(mut tls) => {
            // Not every metrics scraper supports HTTP/2.
            tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
            let acceptor = TlsAcceptor::from(Arc::new(tls));
            let handshakes = sockets.map_ok(move |socket| {
                let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(socket));
                async { handshake.await? }
            });
            let tls_streams = handshakes.try_buffer_unordered(MAX_CONCURRENT_HANDSHAKES);
            tokio::spawn(server.serve_with_incoming(tls_streams.filter(|stream| future::ready(stream.is_ok()))))
        }
    };
    tracing::info!("listening on {address}");
    Ok(address)
}
