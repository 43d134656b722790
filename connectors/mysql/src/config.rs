//! Opens a session from a connection's URL and settings.

use std::time::Duration;

use mysql_async::prelude::Queryable;
use mysql_async::{ClientIdentity, Conn, DriverError, Error as MysqlError, IoError, OptsBuilder, SslOpts};
use openssl::pkcs12::Pkcs12;
use openssl::pkey::PKey;
use openssl::x509::X509;
use tailrace_config::{Address, Connection, TlsMode, tls};
use tailrace_connector_api::read_file;
use tailrace_model::{Error, Result, format_error_chain, limits};

use crate::errors::classify_error;

const DEFAULT_PORT: u16 = 3306;
const DEFAULT_CONNECT_TIMEOUT_SECONDS: u64 = 10;
const MAX_TIMEOUT_SECONDS: u64 = 31_536_000;
/// A JDBC parameter whose name contains one of these configures encryption or certificate trust.
const TLS_KEYWORDS: [&str; 7] = ["ssl", "tls", "certificate", "keystore", "truststore", "publickeyfile", "fips"];

pub struct MysqlConfig {
    options: OptsBuilder,
    tls: SslOpts,
    tls_mode: TlsMode,
    connect_timeout: Duration,
    init_sql: String,
    display_url: String,
}

impl MysqlConfig {
    pub fn new(connection: &Connection) -> Result<Self> {
        let mut address = connection.address.clone();
        let [(host, port)] = &address.hosts.clone()[..] else {
            return Err(Error::usage("write the URL as mysql://user:password@host:3306/database, with one host"));
        };
        let user = address.take_parameter("user").or(address.user.clone());
        let password = address.take_parameter("password").or(address.password.clone());
        let database = Some(address.path.clone()).filter(|name| !name.is_empty());
        let mut options = OptsBuilder::default().user(user).pass(password).db_name(database).stmt_cache_size(4);
        options = options.ip_or_hostname(host).tcp_port(port.unwrap_or(DEFAULT_PORT));
        options = options.socket(address.take_parameter("socket")).prefer_socket(false);
        options = options.max_allowed_packet(Some(limits::MAX_ROW_BYTES)).tcp_keepalive(Some(Duration::from_secs(30)));
        let connect_timeout = parse_connect_timeout(address.take_parameter("connect_timeout"))?;
        let tls = tls::TlsOptions::take_from_address(&mut address, &connection.settings)?;
        let requested_mode = if address.scheme.starts_with("jdbc:") {
            resolve_jdbc_tls_mode(&address)?
        } else {
            address.check_no_unknown_parameters()?;
            None
        };
        let system_mode = (tls.root_certificate.as_deref() == Some("system")).then_some(TlsMode::VerifyFull);
        let tls_mode = tls.mode.max(requested_mode).or(system_mode).unwrap_or(TlsMode::Prefer);
        // By default the server disconnects a client that reads no rows for 60 seconds, and a target can block for
        // longer. The other sql_modes only restrict writes or change how values are formatted.
        let init_sql = format!(
            "SET NAMES utf8mb4;SET time_zone = '+00:00', autocommit = 1, sql_select_limit = 18446744073709551615, \
             sql_big_selects = 1, sql_mode = 'ANSI_QUOTES,NO_BACKSLASH_ESCAPES', lock_wait_timeout = 2, \
             net_write_timeout = {0}, wait_timeout = {0};\
             SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",
            connection.settings.stall_timeout.as_secs().clamp(60, MAX_TIMEOUT_SECONDS)
        );
        let tls = build_tls_options(&tls, tls_mode)?;
        Ok(Self { options, tls, tls_mode, connect_timeout, init_sql, display_url: address.to_string() })
    }

    pub async fn connect(&self) -> Result<Conn> {
        let open = |uses_tls: bool| Conn::new(self.options.clone().ssl_opts(uses_tls.then(|| self.tls.clone())));
        let connect = async {
            let mut conn = match (open(self.tls_mode >= TlsMode::Prefer).await, self.tls_mode) {
                (Err(MysqlError::Driver(DriverError::NoClientSslFlagFromServer)), TlsMode::Prefer) => open(false).await,
                (Err(MysqlError::Server(_)), TlsMode::Allow) => open(true).await,
                (connected, _) => connected,
            }?;
            for statement in self.init_sql.split(';') {
                conn.query_drop(statement).await?;
            }
            // Each variable exists on only one of MySQL and MariaDB. MySQL otherwise caches table sizes for a day.
            for variable in ["max_statement_time", "max_execution_time", "information_schema_stats_expiry"] {
                let _ = conn.query_drop(format!("SET {variable} = 0")).await;
            }
            Ok(conn)
        };
        let connected = tokio::time::timeout(self.connect_timeout, connect).await;
        let unreachable_error = |cause: &str| Error::unreachable(&self.display_url, cause);
        connected.map_err(|_| unreachable_error("it did not answer in time"))?.map_err(|error| match error {
            MysqlError::Io(IoError::Io(cause)) => unreachable_error(&cause.to_string()),
            MysqlError::Driver(DriverError::ConnectionClosed) => unreachable_error("it closed the connection"),
            MysqlError::Server(_) => classify_error(error),
            _ => Error::permanent(format!("{}; check sslmode and sslrootcert", format_error_chain(&error))),
        })
    }
}

/// Zero means the default, as it does in a PostgreSQL URL.
fn parse_connect_timeout(connect_timeout: Option<String>) -> Result<Duration> {
    let seconds = connect_timeout.map(|seconds| seconds.parse::<u64>()).transpose();
    let seconds = seconds.map_err(|_| Error::usage("the URL's connect_timeout is not a number"))?;
    Ok(Duration::from_secs(seconds.filter(|seconds| *seconds > 0).unwrap_or(DEFAULT_CONNECT_TIMEOUT_SECONDS)))
}

/// Returns the strictest TLS mode that any Connector/J or MariaDB driver parameter requests.
fn resolve_jdbc_tls_mode(address: &Address) -> Result<Option<TlsMode>> {
    let is_set = |parameter_name: &str| {
        address.parameters.iter().any(|(name, value)| {
            name.eq_ignore_ascii_case(parameter_name) && tls::parse_boolean_parameter(name, value).is_ok_and(|on| on)
        })
    };
    let verify_mode = if is_set("disableSslHostnameVerification") { TlsMode::VerifyCa } else { TlsMode::VerifyFull };
    // Only MariaDB's driver verifies the server by default.
    let verifies_by_default = address.scheme == "jdbc:mariadb" && !is_set("trustServerCertificate");
    let mut strictest = None;
    for (name, value) in &address.parameters {
        let is_on = || tls::parse_boolean_parameter(name, value);
        strictest = strictest.max(match name.to_lowercase().as_str() {
            "sslmode" => Some(parse_tls_mode(value)?),
            "usessl" if !is_on()? => Some(TlsMode::Disable),
            "usessl" => Some(if verifies_by_default { verify_mode } else { TlsMode::Require }),
            "requiressl" => is_on()?.then_some(TlsMode::Require),
            "verifyservercertificate" => is_on()?.then_some(TlsMode::VerifyCa),
            "trustservercertificate" => (!is_on()?).then_some(verify_mode),
            "disablesslhostnameverification" => (!is_on()?).then_some(TlsMode::VerifyFull),
            other if TLS_KEYWORDS.iter().any(|keyword| other.contains(keyword)) => {
                return Err(Error::usage(format!(
                    "the URL's parameter \"{name}\" needs the JDBC driver; set `jars`, \
                     or replace it with sslmode, sslrootcert, sslcert and sslkey"
                )));
            }
            _ => None,
        });
    }
    Ok(strictest)
}

fn parse_tls_mode(name: &str) -> Result<TlsMode> {
    match name.to_lowercase().replace('_', "-").as_str() {
        "disabled" | "disable" | "false" | "0" => Ok(TlsMode::Disable),
        "preferred" => Ok(TlsMode::Prefer),
        "required" | "trust" => Ok(TlsMode::Require),
        "verify-ca" => Ok(TlsMode::VerifyCa),
        "verify-identity" | "verify-full" | "true" | "1" => Ok(TlsMode::VerifyFull),
        _ => Err(Error::usage("sslMode must be DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY")),
    }
}

fn build_tls_options(tls: &tls::TlsOptions, mode: TlsMode) -> Result<SslOpts> {
    let ca_certificate = tls.get_root_certificate_path().map(read_file).transpose()?;
    let identity = tls.get_identity_paths()?.map(|(certificate, key)| {
        let (certificate, key) = (read_file(certificate)?, read_file(key)?);
        let build_bundle = || {
            let certificate = X509::from_pem(&certificate)?;
            Pkcs12::builder().cert(&certificate).pkey(&*PKey::private_key_from_pem(&key)?).build2("")?.to_der()
        };
        let bundle = build_bundle().map_err(|error| Error::usage(format!("cannot read sslcert and sslkey: {error}")));
        bundle.map(|bundle| ClientIdentity::new(bundle.into()))
    });
    let mut options = SslOpts::default().with_disable_built_in_roots(ca_certificate.is_some());
    options = options.with_root_certs(ca_certificate.into_iter().map(Into::into).collect());
    options = options.with_danger_accept_invalid_certs(!tls.verifies_server(mode));
    options = options.with_danger_skip_domain_validation(mode != TlsMode::VerifyFull);
    Ok(options.with_client_identity(identity.transpose()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zero_connect_timeout_uses_default() {
        let seconds = |text: &str| parse_connect_timeout(Some(text.to_owned())).ok().map(|timeout| timeout.as_secs());
        assert_eq!(["0", "3", "soon"].map(seconds), [Some(DEFAULT_CONNECT_TIMEOUT_SECONDS), Some(3), None]);
    }

    fn resolve_tls_mode(driver: &str, query: &str) -> Option<TlsMode> {
        let address = Address::parse(&format!("jdbc:{driver}://db/shop?{query}")).unwrap();
        let connection = Connection { name: String::new(), address, settings: Default::default() };
        MysqlConfig::new(&connection).ok().map(|config| config.tls_mode)
    }

    #[test]
    fn strictest_jdbc_parameter_sets_tls_mode() {
        let cases = [
            ("mysql", "serverTimezone=UTC&allowPublicKeyRetrieval=true", TlsMode::Prefer),
            ("mysql", "useSSL=false&verifyServerCertificate=false&requireSSL=false", TlsMode::Disable),
            ("mysql", "useSSL=true", TlsMode::Require),
            ("mysql", "requireSSL=true", TlsMode::Require),
            ("mysql", "useSSL=true&verifyServerCertificate=true", TlsMode::VerifyCa),
            ("mysql", "sslmode=prefer&requireSSL=yes", TlsMode::Require),
            ("mysql", "useSSL=false&sslMode=VERIFY_IDENTITY", TlsMode::VerifyFull),
            ("mysql", "sslrootcert=system", TlsMode::VerifyFull),
            ("mariadb", "usessl=TRUE", TlsMode::VerifyFull),
            ("mariadb", "useSsl=true&disableSslHostnameVerification=true", TlsMode::VerifyCa),
            ("mariadb", "useSsl=true&trustServerCertificate=true", TlsMode::Require),
            ("mariadb", "sslMode=trust", TlsMode::Require),
        ];
        for (driver, query, expected) in cases {
            assert_eq!(resolve_tls_mode(driver, query), Some(expected), "{query}");
        }
    }

    #[test]
    fn unsupported_tls_parameter_is_rejected() {
        let stores = ["trustCertificateKeyStoreUrl=file:ca.jks", "trustStore=ca.jks", "serverSslCert=ca.crt"];
        for query in stores.into_iter().chain(["tlsVersions=TLSv1.3", "requireSSL=maybe", "sslMode=strict"]) {
            assert_eq!(resolve_tls_mode("mysql", query), None, "{query}");
        }
    }
}
