//! Implements libpq's `sslmode`. It uses OpenSSL, as libpq does, because rustls rejects the certificates that the
//! PostgreSQL manual describes: self-signed, X.509 version 1, or identified only by a common name.

use std::path::PathBuf;

use futures::future::BoxFuture;
use openssl::error::ErrorStack;
use openssl::ssl::{SslConnector, SslFiletype, SslMethod, SslVerifyMode};
use openssl::x509::store::X509StoreBuilder;
use postgres_openssl::{TlsConnector, TlsStream};
use tailrace_config::{TlsMode, TlsOptions};
use tailrace_model::{Error, Result};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_postgres::Socket;
use tokio_postgres::config::SslMode;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};

#[derive(Clone)]
enum TrustRoots {
    Unverified,
    System,
    File(PathBuf),
}

#[derive(Clone)]
pub struct PostgresTls {
    mode: TlsMode,
    trust_roots: TrustRoots,
    client_identity: Option<(PathBuf, PathBuf)>,
    host: String,
}

impl PostgresTls {
    pub fn new(TlsOptions { mode, root_certificate, certificate, key }: TlsOptions) -> Result<Self> {
        let trusts_system = root_certificate.as_deref() == Some("system");
        let mode = mode.unwrap_or(if trusts_system { TlsMode::VerifyFull } else { TlsMode::Prefer });
        if trusts_system && mode != TlsMode::VerifyFull {
            return Err(Error::usage("sslrootcert=system needs sslmode=verify-full"));
        }
        let ca_file = if trusts_system { None } else { resolve_tls_file("sslrootcert", root_certificate, "root.crt")? };
        let trust_roots = match ca_file {
            Some(root_certificate) => TrustRoots::File(root_certificate),
            None if trusts_system => TrustRoots::System,
            None if mode >= TlsMode::VerifyCa => {
                let message = "this sslmode needs sslrootcert: the file of the authority to trust, or `system`";
                return Err(Error::usage(message));
            }
            None => TrustRoots::Unverified,
        };
        let certificate = resolve_tls_file("sslcert", certificate, "postgresql.crt")?;
        let key = resolve_tls_file("sslkey", key, "postgresql.key")?;
        if certificate.is_some() && key.is_none() {
            return Err(Error::usage("sslcert needs sslkey"));
        }
        Ok(Self { mode, trust_roots, client_identity: certificate.zip(key), host: String::new() })
    }

    /// Returns the SSL mode to try first, and the fallback mode if the server rejects it.
    pub fn get_ssl_modes(&self) -> (SslMode, Option<SslMode>) {
        match self.mode {
            TlsMode::Disable => (SslMode::Disable, None),
            TlsMode::Allow => (SslMode::Disable, Some(SslMode::Require)),
            TlsMode::Prefer => (SslMode::Prefer, Some(SslMode::Disable)),
            _ => (SslMode::Require, None),
        }
    }

    pub async fn start_session<S>(&self, host: &str, stream: S) -> Result<TlsStream<S>, TlsError>
    where
        S: AsyncRead + AsyncWrite + Unpin + std::fmt::Debug + Send + Sync + 'static,
    {
        let tls =
            self.build_connector(host).map_err(|error| TlsError(format!("cannot read the TLS files: {error}")))?;
        tls.connect(stream).await.map_err(|error| TlsError(error.to_string()))
    }

    fn build_connector(&self, host: &str) -> Result<TlsConnector, ErrorStack> {
        let mut builder = SslConnector::builder(SslMethod::tls_client())?;
        match &self.trust_roots {
            TrustRoots::Unverified => builder.set_verify(SslVerifyMode::NONE),
            TrustRoots::System => {}
            TrustRoots::File(root_certificate) => {
                builder.set_cert_store(X509StoreBuilder::new()?.build());
                builder.set_ca_file(root_certificate)?;
            }
        }
        if let Some((certificate, key)) = &self.client_identity {
            builder.set_certificate_chain_file(certificate)?;
            builder.set_private_key_file(key, SslFiletype::PEM)?;
        }
        let session = builder.build().configure()?.verify_hostname(self.mode == TlsMode::VerifyFull);
        Ok(TlsConnector::new(session, host))
    }
}

/// Returns `configured_path`, which must exist, or else `~/.postgresql/<default_name>` if that exists.
fn resolve_tls_file(parameter: &str, configured_path: Option<String>, default_name: &str) -> Result<Option<PathBuf>> {
    let get_default_path = || Some(std::env::home_dir()?.join(".postgresql").join(default_name));
    match configured_path.map(PathBuf::from) {
        Some(path) if path.is_file() => Ok(Some(path)),
        Some(path) => Err(Error::usage(format!("{parameter}: there is no file {}", path.display()))),
        None => Ok(get_default_path().filter(|path| path.is_file())),
    }
}

#[derive(Debug)]
pub struct TlsError(String);

impl std::fmt::Display for TlsError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for TlsError {}

impl MakeTlsConnect<Socket> for PostgresTls {
    type Stream = TlsStream<Socket>;
    type TlsConnect = Self;
    type Error = TlsError;

    fn make_tls_connect(&mut self, host: &str) -> Result<Self, TlsError> {
        Ok(Self { host: host.to_owned(), ..self.clone() })
    }
}

/// OpenSSL takes tens of milliseconds to initialize, so it is set up only after the server has accepted TLS.
impl TlsConnect<Socket> for PostgresTls {
    type Stream = TlsStream<Socket>;
    type Error = TlsError;
    type Future = BoxFuture<'static, Result<Self::Stream, TlsError>>;

    fn connect(self, socket: Socket) -> Self::Future {
        Box::pin(async move { self.start_session(&self.host, socket).await })
    }
}
