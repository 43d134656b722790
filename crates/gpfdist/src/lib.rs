//! A server for the gpfdist protocol, through which Greenplum's segments pull rows from a worker or push rows to it.
//!
//! Each endpoint has a random URL path. A read endpoint serves one scan of one session. Other requests are rejected.

mod read_endpoint;
pub mod request;
mod serve;
mod write_endpoint;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use secrecy::{ExposeSecret, SecretString};
use tailrace_model::{Error, Result, ids};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio_rustls::TlsAcceptor;

pub use read_endpoint::ReadEndpoint;
pub use write_endpoint::WriteEndpoint;

/// The maximum number of queued chunks per endpoint. Apart from socket buffers, a transfer buffers nothing else.
const QUEUE_CAPACITY: usize = 4;

#[derive(Clone, Default)]
pub struct GpfdistConfig {
    /// Defaults to a free port on the local address from which the worker reaches Greenplum.
    pub listen: Option<SocketAddr>,
    /// `HOST` or `HOST:PORT`, for when the segments reach the worker at an address other than `listen`.
    pub advertise: Option<String>,
    /// If set, the protocol is `gpfdists`.
    pub tls: Option<Arc<rustls::ServerConfig>>,
    /// Whether rows may be served without TLS on a non-loopback address.
    pub allow_remote_plaintext: bool,
}

pub struct GpfdistServer {
    config: GpfdistConfig,
    runtime: Handle,
    listeners: Mutex<HashMap<IpAddr, SocketAddr>>,
    endpoints: Arc<EndpointRegistry>,
}

impl GpfdistServer {
    /// Starts the server on the current runtime. It binds `config.listen` now, or the default address on first use.
    pub fn start(config: GpfdistConfig) -> Result<Self> {
        let runtime = Handle::current();
        let server = Self { config, runtime, listeners: Mutex::default(), endpoints: Arc::default() };
        server.config.listen.map(|address| server.get_or_bind_listener(address)).transpose()?;
        Ok(server)
    }

    /// Registers `endpoint` under a random path, for a cluster that this process reaches from `local_address`.
    fn register_endpoint(&self, local_address: IpAddr, endpoint: Endpoint) -> Result<ExternalLocation> {
        let bound = self.get_or_bind_listener(self.config.listen.unwrap_or(SocketAddr::new(local_address, 0)))?;
        let address = match &self.config.advertise {
            Some(advertised) => add_default_port(advertised, bound.port()),
            None if bound.ip().is_unspecified() => SocketAddr::new(local_address, bound.port()).to_string(),
            None => bound.to_string(),
        };
        let path = format!("/{}", ids::generate_random_hex(16));
        let url = format!("{}://{address}{path}", if self.config.tls.is_some() { "gpfdists" } else { "gpfdist" });
        lock_mutex(&self.endpoints).insert(path.clone(), endpoint);
        Ok(ExternalLocation { url: url.into(), path, endpoints: self.endpoints.clone() })
    }

    /// Fails if rows would be served without TLS on a non-loopback address: `listen` if set, or else `local_address`.
    pub fn check_transport_security(&self, local_address: IpAddr) -> Result<()> {
        let address = self.config.listen.map_or(local_address, |listen| listen.ip());
        if !address.is_loopback() && self.config.tls.is_none() && !self.config.allow_remote_plaintext {
            return Err(Error::usage(format!(
                "serving rows on {address} needs --gpfdist-cert, --gpfdist-key and --gpfdist-client-ca, or --gpfdist-no-tls to send them unencrypted"
            )));
        }
        Ok(())
    }

    fn get_or_bind_listener(&self, address: SocketAddr) -> Result<SocketAddr> {
        let mut listeners = lock_mutex(&self.listeners);
        if let Some(bound_address) = listeners.get(&address.ip()) {
            return Ok(*bound_address);
        }
        self.check_transport_security(address.ip())?;
        let _runtime = self.runtime.enter();
        let bind_error = |error| Error::usage(format!("cannot listen for segments on {address}: {error}"));
        let listener = std::net::TcpListener::bind(address).map_err(bind_error)?;
        listener.set_nonblocking(true).map_err(bind_error)?;
        let bound_address = listener.local_addr().map_err(bind_error)?;
        let listener = TcpListener::from_std(listener).map_err(bind_error)?;
        let tls = self.config.tls.clone().map(TlsAcceptor::from);
        self.runtime.spawn(serve::accept_connections(listener, tls, self.endpoints.clone()));
        listeners.insert(address.ip(), bound_address);
        Ok(bound_address)
    }
}

/// Appends `port` to `address` unless it has one. The last group of an IPv6 address without brackets is not a port.
fn add_default_port(address: &str, port: u16) -> String {
    let has_port = address.rsplit_once(':').is_some_and(|(_, suffix)| suffix.parse::<u16>().is_ok());
    match address.parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, port).to_string(),
        Err(_) if has_port => address.to_owned(),
        Err(_) => format!("{address}:{port}"),
    }
}

fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The registered endpoints, by URL path.
type EndpointRegistry = Mutex<HashMap<String, Endpoint>>;

#[derive(Clone)]
enum Endpoint {
    Read(Arc<read_endpoint::ReadStream>),
    Write(Arc<write_endpoint::BlockQueue>),
}

/// An external table's `LOCATION`, which is served until this value is dropped. `Display` omits the secret path.
pub struct ExternalLocation {
    url: SecretString,
    path: String,
    endpoints: Arc<EndpointRegistry>,
}

impl ExternalLocation {
    pub fn expose_url(&self) -> &str {
        self.url.expose_secret()
    }

    pub fn redact_path(&self, message: &str) -> String {
        message.replace(&self.path, "")
    }
}

impl std::fmt::Display for ExternalLocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.redact_path(self.expose_url()))
    }
}

impl Drop for ExternalLocation {
    fn drop(&mut self) {
        lock_mutex(&self.endpoints).remove(&self.path);
    }
}

#[cfg(test)]
mod tests;
