//! Tokens and certificates. Traffic beyond loopback must be protected unless the operator opts out.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tailrace_model::{Error, Result, format_error_chain};
use tailrace_proto::Dialer;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity, Uri};

use crate::args::GlobalArgs;
use crate::files;

impl GlobalArgs {
    pub fn read_token(&self) -> Result<Option<String>> {
        let file_token = self.token_file.as_deref().map(files::read_text).transpose()?;
        match file_token.or(std::env::var("TAILRACE_TOKEN").ok()).as_deref().map(str::trim) {
            Some("") => Err(Error::usage("the token is empty; fill in TAILRACE_TOKEN or --token-file, or unset it")),
            token => Ok(token.map(str::to_owned)),
        }
    }

    pub fn get_tls_identity(&self) -> Result<Option<(&Path, &Path)>> {
        match (&self.tls_cert, &self.tls_key) {
            (Some(_), None) | (None, Some(_)) => Err(Error::usage("--tls-cert and --tls-key go together")),
            (certificate, key) => Ok(certificate.as_deref().zip(key.as_deref())),
        }
    }

    pub fn build_dialer(&self) -> Result<Dialer> {
        if self.coordinator.is_empty() {
            return Err(Error::usage("name the cluster with --coordinator URL[,URL] or TAILRACE_COORDINATOR"));
        }
        let endpoint = |url: &String| {
            let url = self.validate_url("--coordinator", url, self.tls_ca.is_some() || self.tls_cert.is_some())?;
            let endpoint = Endpoint::from(url.clone());
            if url.scheme_str() != Some("https") {
                return Ok(endpoint);
            }
            endpoint.tls_config(build_client_tls(&self.tls_ca, self.get_tls_identity()?)?).map_err(tls_setup_error)
        };
        Dialer::new(self.coordinator.iter().map(endpoint).collect::<Result<_>>()?, self.read_token()?.as_deref())
    }

    /// A URL without a scheme defaults to `https`. It defaults to `http` only if `has_tls_files` is false, and either
    /// its host is loopback or `--no-tls` is set.
    pub fn validate_url(&self, option: &str, text: &str, has_tls_files: bool) -> Result<Uri> {
        let invalid_url_error =
            || Error::usage(format!("{option} takes URLs such as https://host:port, without a user or password"));
        let url: Uri = text.trim().parse().map_err(|_| invalid_url_error())?;
        let authority = url.authority().filter(|part| !part.as_str().contains('@')).ok_or_else(invalid_url_error)?;
        let allows_plaintext = self.no_tls || tailrace_config::address::is_loopback(authority.host());
        let scheme = match url.scheme_str() {
            None if allows_plaintext && !has_tls_files => "http",
            None | Some("https") => "https",
            Some("http") if allows_plaintext => "http",
            Some("http") => {
                let message = format!("{option} {url} is not encrypted; use https://, or allow it with --no-tls");
                return Err(Error::usage(message));
            }
            Some(_) => return Err(invalid_url_error()),
        };
        format!("{scheme}://{authority}").parse().map_err(|_| invalid_url_error())
    }
}

pub fn build_client_tls(ca_path: &Option<PathBuf>, identity: Option<(&Path, &Path)>) -> Result<ClientTlsConfig> {
    let config = match ca_path {
        Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(files::read_text(path)?)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    let Some((certificate, key)) = identity else { return Ok(config) };
    Ok(config.identity(Identity::from_pem(files::read_text(certificate)?, files::read_text(key)?)))
}

pub fn build_server_tls((certificate, key): (&Path, &Path), client_ca_path: Option<&Path>) -> Result<ServerConfig> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is what tonic is built with")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = ServerConfig::builder_with_provider(provider.clone());
    let builder = builder.with_safe_default_protocol_versions().map_err(tls_setup_error)?;
    let builder = match client_ca_path {
        None => builder.with_no_client_auth(),
        Some(path) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(read_certificates(path)?);
            let verifier = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider).build();
            builder.with_client_cert_verifier(verifier.map_err(tls_setup_error)?)
        }
    };
    let invalid_key_error = |_| Error::usage("expected an unencrypted private key in PEM form");
    let key = files::parse_file(key, |pem| PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(invalid_key_error))?;
    builder.with_single_cert(read_certificates(certificate)?, key).map_err(tls_setup_error)
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    files::parse_file(path, |pem| match CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(Error::usage("expected certificates in PEM form")),
    })
}

fn tls_setup_error(error: impl std::error::Error) -> Error {
    Error::usage(format!("cannot set up TLS: {}; check the certificate and key files", format_error_chain(&error)))
}
