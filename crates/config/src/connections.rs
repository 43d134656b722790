//! Named connections and their limits, from the connections file and `TAILRACE_CONN_*` variables.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use serde::{Deserialize, Deserializer};
use tailrace_model::connections::{ConnectionLimits, FLIGHT_CONNECTION, is_url, normalize_name};
use tailrace_model::text_or_map::{self, TextOrMap};
use tailrace_model::{Error, Result, StringList, format_suggestion};

use crate::address::{expand_variables, needs_jdbc_driver};
use crate::{Address, yaml};

const VARIABLE_PREFIX: &str = "TAILRACE_CONN_";

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ConnectionSettings {
    url: String,
    max_connections: NonZeroU32,
    max_rows_per_second: Option<NonZeroU64>,
    read_only: bool,
    pub sslmode: Option<String>,
    pub sslrootcert: Option<String>,
    pub sslcert: Option<String>,
    pub sslkey: Option<String>,
    ledger_schema: Option<String>,
    #[serde(deserialize_with = "deserialize_duration")]
    lock_wait: Duration,
    #[serde(deserialize_with = "deserialize_duration")]
    pub stall_timeout: Duration,
    #[serde(deserialize_with = "deserialize_duration")]
    pub max_snapshot_age: Duration,
    #[serde(deserialize_with = "deserialize_duration")]
    pub keep_history: Duration,
    #[serde(deserialize_with = "deserialize_duration")]
    pub keep_scratch: Duration,
    pub jars: Option<StringList>,
    pub driver: Option<String>,
    pub dialect: Option<String>,
    pub java_options: Option<StringList>,
    user: Option<String>,
    password: Option<String>,
    /// In a [`Connection`], this also contains the user and the password, and variables are expanded.
    pub properties: BTreeMap<String, String>,
}

impl Default for ConnectionSettings {
    fn default() -> Self {
        let limits = ConnectionLimits::default();
        Self {
            url: String::new(),
            max_connections: NonZeroU32::new(limits.max_connections).expect("the default is not zero"),
            max_rows_per_second: None,
            read_only: false,
            sslmode: None,
            sslrootcert: None,
            sslcert: None,
            sslkey: None,
            ledger_schema: None,
            lock_wait: limits.lock_wait,
            stall_timeout: Duration::from_hours(4),
            max_snapshot_age: Duration::from_hours(12),
            keep_history: Duration::from_hours(90 * 24),
            keep_scratch: Duration::from_hours(24),
            jars: None,
            driver: None,
            dialect: None,
            java_options: None,
            user: None,
            password: None,
            properties: BTreeMap::new(),
        }
    }
}

impl ConnectionSettings {
    fn from_url(url: &str) -> Self {
        Self { url: url.to_owned(), ..Self::default() }
    }

    pub fn take_ledger_schema(&self, address: &mut Address) -> String {
        address.take_parameter("ledger_schema").or(self.ledger_schema.clone()).unwrap_or_else(|| "tailrace".to_owned())
    }

    pub fn get_limits(&self) -> ConnectionLimits {
        ConnectionLimits {
            max_connections: self.max_connections.get(),
            max_rows_per_second: self.max_rows_per_second.map(NonZeroU64::get),
            read_only: self.read_only,
            lock_wait: self.lock_wait,
        }
    }
}

fn deserialize_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    humantime::parse_duration(&String::deserialize(deserializer)?)
        .map_err(|_| serde::de::Error::custom("expected a duration such as 30s, 10m or 2h"))
}

/// A value in the connections file: a URL, or a map of settings.
struct UrlOrSettings(ConnectionSettings);

impl<'de> Deserialize<'de> for UrlOrSettings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match text_or_map::deserialize::<ConnectionSettings, _>(deserializer, "a URL, or a map with `url`")? {
            TextOrMap::Text(url) => Ok(Self(ConnectionSettings::from_url(&url))),
            TextOrMap::Map(settings) if settings.url.is_empty() => Err(serde::de::Error::missing_field("url")),
            TextOrMap::Map(settings) => Ok(Self(settings)),
        }
    }
}

#[derive(Clone)]
pub struct Connection {
    pub name: String,
    pub address: Address,
    pub settings: ConnectionSettings,
}

/// Every connection that this process may open.
#[derive(Clone, Default)]
pub struct Connections {
    by_key: BTreeMap<String, ConnectionSettings>,
    environment: BTreeMap<String, String>,
}

impl Connections {
    pub fn new(file: Option<&str>, environment: BTreeMap<String, String>) -> Result<Self> {
        let urls = environment.iter().filter_map(|(name, url)| Some((name.strip_prefix(VARIABLE_PREFIX)?, url)));
        let mut by_key =
            BTreeMap::from_iter(urls.map(|(name, url)| (normalize_name(name), ConnectionSettings::from_url(url))));
        let file_entries: Option<BTreeMap<String, UrlOrSettings>> = file.map(yaml::parse).transpose()?.flatten();
        let mut names_by_key = BTreeMap::new();
        for (name, settings) in file_entries.unwrap_or_default() {
            if is_url(&name) {
                return Err(Error::usage("a connection's name has a colon; write each line as `name: URL`"));
            }
            if let Some(other) = names_by_key.insert(normalize_name(&name), name.clone()) {
                return Err(Error::usage(format!(
                    "\"{other}\" and \"{name}\" are the same connection name, ignoring case and punctuation; rename one of them"
                )));
            }
            by_key.insert(normalize_name(&name), settings.0);
        }
        Ok(Self { by_key, environment })
    }

    /// Registers a `url` from a job file, and returns its generated connection name, which omits the password.
    pub fn add_url(&mut self, url: &str) -> Result<String> {
        let redacted_url = self.build_connection("", ConnectionSettings::from_url(url))?.address.to_string();
        let is_available = |name: &String| self.by_key.get(name).is_none_or(|existing| existing.url == url);
        let mut names = [redacted_url.clone()].into_iter().chain((2..).map(|n| format!("{redacted_url} ({n})")));
        let name = names.find(is_available).expect("the numbered names are unbounded");
        self.by_key.insert(name.clone(), ConnectionSettings::from_url(url));
        Ok(name)
    }

    pub fn get(&self, name: &str) -> Result<Connection> {
        let Some(settings) = self.by_key.get(&normalize_name(name)) else {
            let hint = format_suggestion(name, self.by_key.keys().map(String::as_str).filter(|name| !is_url(name)));
            let variable = format!("{VARIABLE_PREFIX}{}", normalize_name(name).to_uppercase());
            let remedy = format!("add it to the --connections file or set {variable}{hint}");
            return Err(Error::usage(format!("no connection is named \"{name}\": {remedy}")).with_connection(name));
        };
        self.build_connection(name, settings.clone()).map_err(|error| error.with_connection_context(name))
    }

    pub fn get_limits(&self) -> BTreeMap<String, ConnectionLimits> {
        self.by_key.iter().map(|(key, settings)| (key.clone(), settings.get_limits())).collect()
    }

    /// Registers an effectively unlimited pseudo-connection for Flight clients, so only the other side's limits apply.
    pub fn add_flight_connection(&mut self) {
        let max_connections = NonZeroU32::new(1 << 20).expect("1 << 20 is not zero");
        let settings = ConnectionSettings { max_connections, ..ConnectionSettings::from_url("flight://client") };
        self.by_key.insert(FLIGHT_CONNECTION.to_owned(), settings);
    }

    fn build_connection(&self, name: &str, mut settings: ConnectionSettings) -> Result<Connection> {
        let expand = |text: &str, percent_encodes| {
            expand_variables(text, percent_encodes, |name| self.environment.get(name).cloned())
        };
        let url = expand(&settings.url, false)?;
        let login = [("user", settings.user.take()), ("password", settings.password.take())];
        settings.properties.extend(login.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))));
        for value in settings.properties.values_mut() {
            *value = expand(value, false)?;
        }
        let address = if needs_jdbc_driver(&url) || settings.jars.is_some() || settings.driver.is_some() {
            Address::for_jdbc_driver(&url)
        } else {
            let mut address = Address::parse(&expand(&settings.url, true)?)?;
            address.user = address.user.or(settings.properties.remove("user"));
            address.password = address.password.or(settings.properties.remove("password"));
            address.parameters.extend(std::mem::take(&mut settings.properties));
            address
        };
        Ok(Connection { name: name.to_owned(), address, settings })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_overrides_environment() {
        let environment = [("TAILRACE_CONN_MY_DB", "postgres://env/a"), ("TAILRACE_CONN_B", "postgres://env/b")];
        let environment = environment.map(|(name, url)| (name.to_owned(), url.to_owned())).into();
        let connections =
            Connections::new(Some("my-db: {url: 'postgres://file/a', max_connections: 2}"), environment).unwrap();
        assert_eq!(connections.get("my-db").unwrap().address.to_string(), "postgres://file/a");
        assert_eq!(connections.get("b").unwrap().address.to_string(), "postgres://env/b");
        assert_eq!(connections.get_limits()["my_db"].max_connections, 2);
    }

    #[test]
    fn parse_errors_omit_passwords() {
        let files = [
            "a: {url: 'postgres://u:hunter2@h/d', max_conections: 2}",
            "a: {max_connections: 'postgres://u:hunter2@h/d'}",
            "postgres://u:hunter2@h/d",
            "a: {postgres://u:hunter2@h/d}",
            "a: 'postgres://u:hunter2@h/d",
        ];
        for file in files {
            let error = Connections::new(Some(file), BTreeMap::new()).err().unwrap();
            assert!(!error.message.contains("hunter2"), "{error}");
        }
    }
}
