//! Parses a connection's URL and settings, and opens the connection.

use std::sync::Mutex;
use std::time::Duration;

use tailrace_config::{Connection, ConnectionSettings, tls};
use tailrace_model::{Error, ErrorKind, Result, format_error_chain};
use tokio::task::JoinHandle;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Config, SimpleQueryMessage};

use super::ServerResult;
use super::errors::classify_error;
use super::libpq::{self, PasswordFile, get_env};
use super::tls::PostgresTls;

const DEFAULT_PORT: u16 = 5432;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

const IS_STANDBY: &str = "pg_is_in_recovery()";
const IS_READ_ONLY: &str = "current_setting('transaction_read_only') = 'on'";

type ClientAndDriver = (tokio_postgres::Client, JoinHandle<()>);

pub struct ClientConfig {
    pub name: String,
    pub settings: ConnectionSettings,
    pub ledger_schema: String,
    /// Each host's driver configuration, with and without the password, in the order in which the hosts are tried.
    hosts: Vec<(Config, Config)>,
    /// `target_session_attrs`, and the condition that a server must meet in each pass over the hosts.
    session_attributes: (String, Vec<Option<String>>),
    /// The index in `hosts`, and the SSL mode, of the last successful connection attempt.
    connected_host: Mutex<(usize, SslMode)>,
    pub connect_timeout: Duration,
    pub tls: PostgresTls,
    display_address: String,
}

impl ClientConfig {
    pub fn new(connection: &Connection, application_name: &str) -> Result<Self> {
        let mut address = connection.address.clone();
        let mut settings = connection.settings.clone();
        let mut driver_config = Config::new();
        let parse_u16 = |key: &str, text: Option<String>| {
            let to_error = |_| Error::usage(format!("the URL's {key} is not a number"));
            text.map(|text| text.parse::<u16>().map_err(to_error)).transpose()
        };
        let port_text = address.take_parameter("port").or_else(|| get_env("PGPORT"));
        let default_port = parse_u16("port", port_text)?.unwrap_or(DEFAULT_PORT);
        let default_hosts = address.hosts.is_empty().then(|| get_env("PGHOST").unwrap_or_default());
        if let Some(hosts) = address.take_parameter("host").or(default_hosts) {
            let port = address.hosts.first().and_then(|(_, port)| *port);
            address.hosts = hosts.split(',').map(|host| (host.to_owned(), port)).collect();
        }
        for (host, port) in address.hosts.iter_mut().filter(|(host, _)| host.is_empty()) {
            let default = || libpq::find_default_host(port.unwrap_or(default_port)).to_owned();
            *host = get_env("PGHOST").unwrap_or_else(default);
        }
        let user = address.take_parameter("user").or(address.user.clone()).or_else(|| get_env("PGUSER"));
        let user = user.or_else(libpq::get_system_user).ok_or_else(|| Error::usage("the URL has no user"))?;
        let database = address.take_parameter("dbname").or(Some(address.path.clone())).filter(|name| !name.is_empty());
        let database = database.or_else(|| get_env("PGDATABASE")).unwrap_or_else(|| user.clone());
        let password = address.take_parameter("password").or(address.password.clone()).or(get_env("PGPASSWORD"));
        let password_file = if password.is_none() { PasswordFile::read()? } else { PasswordFile::default() };
        driver_config.user(&user).dbname(&database);
        if let Some(options) = address.take_parameter("options") {
            driver_config.options(options);
        }
        let session_attributes = address.take_parameter("target_session_attrs").unwrap_or_else(|| "any".to_owned());
        let pass_conditions = match session_attributes.as_str() {
            "any" => vec![None],
            "read-write" => vec![Some(format!("NOT {IS_READ_ONLY}"))],
            "read-only" => vec![Some(IS_READ_ONLY.to_owned())],
            "primary" => vec![Some(format!("NOT {IS_STANDBY}"))],
            "standby" => vec![Some(IS_STANDBY.to_owned())],
            "prefer-standby" => vec![Some(IS_STANDBY.to_owned()), None],
            _ => {
                return Err(Error::usage(
                    "target_session_attrs must be any, read-write, read-only, primary, standby or prefer-standby",
                ));
            }
        };
        let timeout = parse_u16("connect_timeout", address.take_parameter("connect_timeout"))?;
        let timeout = timeout.filter(|seconds| *seconds > 0);
        let connect_timeout = timeout.map_or(CONNECT_TIMEOUT, |seconds| Duration::from_secs(seconds.into()));
        // Tailrace identifies its sessions by `application_name`, so the URL's value is ignored.
        address.take_parameter("application_name");
        driver_config.application_name(application_name).connect_timeout(connect_timeout).keepalives_retries(3);
        driver_config.keepalives_idle(Duration::from_secs(30)).keepalives_interval(Duration::from_secs(10));

        let mut hosts = Vec::new();
        for (host, port) in &address.hosts {
            let mut driver_config = driver_config.clone();
            let port = port.unwrap_or(default_port);
            driver_config.host(host).port(port);
            let without_password = driver_config.clone();
            let find_password = || password_file.find_password(host, port, &database, &user);
            if let Some(password) = password.clone().or_else(find_password) {
                driver_config.password(password);
            }
            hosts.push((driver_config, without_password));
        }

        settings.sslmode = settings.sslmode.take().or_else(|| get_env("PGSSLMODE"));
        let tls = PostgresTls::new(tls::TlsOptions::take_from_address(&mut address, &settings)?)?;
        let ledger_schema = settings.take_ledger_schema(&mut address);
        address.check_no_unknown_parameters()?;
        Ok(Self {
            name: connection.name.clone(),
            settings,
            ledger_schema,
            hosts,
            session_attributes: (session_attributes, pass_conditions),
            connected_host: Mutex::new((0, SslMode::Require)),
            connect_timeout,
            tls,
            display_address: address.to_string(),
        })
    }

    pub fn first_tcp_host(&self) -> Option<(&str, u16)> {
        let (first, _) = self.hosts.first()?;
        let Host::Tcp(host) = first.get_hosts().first()? else { return None };
        Some((host, *first.get_ports().first()?))
    }

    /// Returns the host that [`Self::connect`] has chosen, and the SSL mode that it has accepted.
    pub fn get_connected_host(&self) -> (&Config, SslMode) {
        let (index, ssl_mode) = *self.connected_host.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        (&self.hosts[index].0, ssl_mode)
    }

    pub async fn connect(&self) -> Result<ClientAndDriver> {
        let (attributes, pass_conditions) = &self.session_attributes;
        let unreachable_error = |cause: &str| Error::unreachable(&self.display_address, cause);
        // The driver's timeout covers only the TCP handshake, and a server can accept a connection and never respond.
        let timeout = self.connect_timeout + Duration::from_secs(1);
        let mut last_error = unreachable_error("the URL has no host");
        for condition in pass_conditions.iter().map(Option::as_deref) {
            for (host, without_password) in &self.hosts {
                last_error = match tokio::time::timeout(timeout, self.connect_to_host(host, condition)).await {
                    Ok(Ok(Some(connected))) => return Ok(connected),
                    Ok(Ok(None)) => unreachable_error(&format!("no server matches target_session_attrs={attributes}")),
                    Ok(Err(error)) if self.is_pooler_login_failure(&error, without_password).await => {
                        let cause = format_error_chain(&error);
                        Error::new(ErrorKind::Unreachable, format!("{cause}; check the user and password"))
                    }
                    Ok(Err(error)) => self.convert_connect_error(error),
                    Err(_) => unreachable_error("the connection attempt timed out"),
                };
            }
        }
        Err(last_error)
    }

    /// PgBouncer sends one SQLSTATE for a wrong password and for a full pool, but a full pool never requests a password.
    async fn is_pooler_login_failure(&self, error: &tokio_postgres::Error, without_password: &Config) -> bool {
        let probe = tokio::time::timeout(self.connect_timeout, self.connect_to_host(without_password, None));
        error.code() == Some(&SqlState::PROTOCOL_VIOLATION)
            && matches!(probe.await, Ok(Err(probe_error)) if probe_error.code().is_none())
    }

    /// Returns `None` if the server does not meet `condition`.
    async fn connect_to_host(&self, host: &Config, condition: Option<&str>) -> ServerResult<Option<ClientAndDriver>> {
        let is_unix = matches!(host.get_hosts(), [Host::Unix(_)]);
        let (first_mode, fallback_mode) = if is_unix { (SslMode::Disable, None) } else { self.tls.get_ssl_modes() };
        let connected = match (self.connect_with_ssl_mode(host, first_mode).await, fallback_mode) {
            // Like libpq, retry with `fallback_mode` if the TLS handshake fails or pg_hba.conf rejects the connection.
            (Err(error), Some(fallback_mode))
                if is_tls_error(&error) || error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION) =>
            {
                let result = self.connect_with_ssl_mode(host, fallback_mode).await;
                result.map_err(|fallback_error| if fallback_error.code().is_some() { fallback_error } else { error })
            }
            (result, _) => result,
        }?;
        let Some(condition) = condition else { return Ok(Some(connected)) };
        let messages = connected.0.simple_query(&format!("SELECT 1 WHERE {condition}")).await?;
        Ok(messages.iter().any(|message| matches!(message, SimpleQueryMessage::Row(_))).then_some(connected))
    }

    async fn connect_with_ssl_mode(&self, host: &Config, mode: SslMode) -> ServerResult<ClientAndDriver> {
        let (client, connection) = host.clone().ssl_mode(mode).connect(self.tls.clone()).await?;
        if let Some(index) = self.hosts.iter().position(|(config, _)| config == host) {
            *self.connected_host.lock().unwrap_or_else(std::sync::PoisonError::into_inner) = (index, mode);
        }
        let driver = tokio::spawn(async move {
            if let Err(error) = connection.await {
                tracing::debug!("a connection ended: {}", format_error_chain(&error));
            }
        });
        Ok((client, driver))
    }

    fn convert_connect_error(&self, error: tokio_postgres::Error) -> Error {
        if let Some(database_error) = error.as_db_error() {
            let message = database_error.message();
            let hint = match database_error.code().code() {
                code if code.starts_with("28") => "check the user and password, and the server's pg_hba.conf",
                "3D000" => "check the database's name in the URL",
                _ => return classify_error(error),
            };
            return Error::permanent(format!("{message}; {hint}"));
        }
        let hint = match std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<std::io::Error>()) {
            Some(cause) => return Error::unreachable(&self.display_address, cause),
            None if error.is_closed() => return Error::unreachable(&self.display_address, "it closed the connection"),
            None if is_tls_error(&error) => "check sslmode and sslrootcert",
            None => "check the URL's user, password and sslmode",
        };
        Error::permanent(format!("{}; {hint}", format_error_chain(&error)))
    }
}

fn is_tls_error(error: &tokio_postgres::Error) -> bool {
    std::error::Error::source(error).is_some_and(|cause| cause.is::<super::tls::TlsError>())
}
