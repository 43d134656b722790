//! libpq's TLS options, which all connection types accept.

use tailrace_model::{Error, Result};

use crate::{Address, ConnectionSettings};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TlsMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

pub struct TlsOptions {
    pub mode: Option<TlsMode>,
    /// A file path, or `system`.
    pub root_certificate: Option<String>,
    pub certificate: Option<String>,
    pub key: Option<String>,
}

impl TlsOptions {
    /// Removes the TLS parameters from `address`; they override `settings`. As in PostgreSQL's JDBC driver, `ssl=true`
    /// means `verify-full` unless the URL has an `sslmode`.
    pub fn take_from_address(address: &mut Address, settings: &ConnectionSettings) -> Result<Self> {
        let ssl = address.take_parameter("ssl");
        let requires_ssl = ssl.map_or(Ok(false), |value| parse_boolean_parameter("ssl", &value))?;
        if requires_ssl && address.parameters.iter().all(|(name, _)| name != "sslmode") {
            address.parameters.push(("sslmode".to_owned(), "verify-full".to_owned()));
        }
        let mut take_option = |name, setting: &Option<String>| address.take_parameter(name).or(setting.clone());
        let mode = take_option("sslmode", &settings.sslmode).map(|name| serde_json::from_value::<TlsMode>(name.into()));
        let reason = "sslmode must be disable, allow, prefer, require, verify-ca or verify-full";
        let mode = mode.transpose().map_err(|_| Error::usage(reason))?;
        if requires_ssl && mode < Some(TlsMode::Require) {
            return Err(Error::usage("ssl=true asks for encryption, and this sslmode does not; remove one of them"));
        }
        Ok(Self {
            mode,
            root_certificate: take_option("sslrootcert", &settings.sslrootcert),
            certificate: take_option("sslcert", &settings.sslcert),
            key: take_option("sslkey", &settings.sslkey),
        })
    }

    pub fn get_root_certificate_path(&self) -> Option<&str> {
        self.root_certificate.as_deref().filter(|path| *path != "system")
    }

    /// As in libpq, every mode verifies the server if a root certificate is set.
    pub fn verifies_server(&self, mode: TlsMode) -> bool {
        mode >= TlsMode::VerifyCa || self.root_certificate.is_some()
    }

    /// Returns the paths of the client certificate and its private key.
    pub fn get_identity_paths(&self) -> Result<Option<(&str, &str)>> {
        match (self.certificate.as_deref(), self.key.as_deref()) {
            (Some(_), None) | (None, Some(_)) => Err(Error::usage("sslcert and sslkey must be set together")),
            (certificate, key) => Ok(certificate.zip(key)),
        }
    }
}

/// Parses a boolean URL parameter as JDBC drivers do. An empty `value` is true.
pub fn parse_boolean_parameter(name: &str, value: &str) -> Result<bool> {
    match value.to_lowercase().as_str() {
        "" | "true" | "yes" | "1" => Ok(true),
        "false" | "no" | "0" => Ok(false),
        _ => Err(Error::usage(format!("the URL's {name} must be true or false"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ssl_true_is_never_ignored() {
        let settings: ConnectionSettings = crate::from_yaml("sslmode: disable").unwrap();
        let queries = [
            ("ssl=true", Some(TlsMode::VerifyFull)),
            ("ssl=TRUE", Some(TlsMode::VerifyFull)),
            ("ssl=", Some(TlsMode::VerifyFull)),
            ("ssl=true&sslmode=require", Some(TlsMode::Require)),
            ("ssl=false", Some(TlsMode::Disable)),
            ("ssl=true&sslmode=prefer", None),
            ("ssl=require", None),
        ];
        for (query, mode) in queries {
            let mut address = Address::parse(&format!("jdbc:postgresql://db/x?{query}")).unwrap();
            assert_eq!(
                TlsOptions::take_from_address(&mut address, &settings).ok().and_then(|tls| tls.mode),
                mode,
                "{query}"
            );
        }
    }
}
