//! Converts a `kafka://` URL to librdkafka settings.

use rdkafka::ClientConfig;
use tailrace_config::{Connection, TlsMode, tls};
use tailrace_model::{Error, Result, format_suggestion, is_url, map_join};

const DEFAULT_PORT: u16 = 9092;
const PARAMETERS: [&str; 5] = ["sslmode", "sslrootcert", "sslcert", "sslkey", "sasl"];
const MECHANISMS: [&str; 3] = ["scram-sha-512", "scram-sha-256", "plain"];

const FIXED_SETTINGS: [(&str, &str); 14] = [
    ("client.id", "tailrace"),
    ("isolation.level", "read_committed"),
    ("check.crcs", "true"),
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("auto.offset.reset", "error"),
    ("enable.partition.eof", "true"),
    ("enable.metrics.push", "false"),
    ("socket.keepalive.enable", "true"),
    ("reconnect.backoff.max.ms", "1000"),
    // These settings limit prefetching. A message that is larger is still fetched.
    ("queued.max.messages.kbytes", "4096"),
    ("fetch.max.bytes", "2097152"),
    ("fetch.queue.backoff.ms", "2"),
    ("fetch.wait.max.ms", "100"),
];

pub struct KafkaConfig {
    pub connection_name: String,
    pub settings: ClientConfig,
}

impl KafkaConfig {
    pub fn new(connection: &Connection) -> Result<Self> {
        let mut address = connection.address.clone();
        let tls = tls::TlsOptions::take_from_address(&mut address, &connection.settings)?;
        let mechanism = address.take_parameter("sasl").map(|name| name.to_lowercase());
        if let Some((name, _)) = address.parameters.first() {
            return Err(Error::usage(format!("unknown parameter \"{name}\"{}", format_suggestion(name, PARAMETERS))));
        }
        if address.hosts.is_empty() || !address.path.is_empty() {
            return Err(Error::usage("write the URL as kafka://host:9092, and give the topic as the job's `topic`"));
        }
        let mut settings = ClientConfig::from_iter(FIXED_SETTINGS.map(|(name, value)| (name.into(), value.into())));
        let brokers = map_join(&address.hosts, ",", |(host, port)| {
            let port = port.unwrap_or(DEFAULT_PORT);
            if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
        });
        settings.set("bootstrap.servers", brokers);

        let uses_sasl = address.user.is_some() || mechanism.is_some();
        if uses_sasl {
            let mechanism = mechanism.as_deref().unwrap_or(MECHANISMS[0]);
            if !MECHANISMS.contains(&mechanism) {
                return Err(Error::usage(format!("`sasl` is one of: {}", MECHANISMS.join(", "))));
            }
            let credentials = address.user.zip(address.password);
            let (user, password) = credentials.ok_or_else(|| Error::usage("SASL needs kafka://user:password@host"))?;
            settings.set("sasl.mechanism", mechanism.to_uppercase());
            settings.set("sasl.username", user).set("sasl.password", password);
        }
        let defaults_to_tls = uses_sasl || tls.root_certificate.is_some() || tls.certificate.is_some();
        let tls_mode = tls.mode.unwrap_or(if defaults_to_tls { TlsMode::VerifyFull } else { TlsMode::Disable });
        let protocol = match (tls_mode, uses_sasl) {
            (TlsMode::Allow | TlsMode::Prefer, _) => {
                return Err(Error::usage("for Kafka, `sslmode` is one of: disable, require, verify-ca, verify-full"));
            }
            (TlsMode::Disable, false) => "plaintext",
            (TlsMode::Disable, true) => "sasl_plaintext",
            (_, false) => "ssl",
            (_, true) => "sasl_ssl",
        };
        settings.set("security.protocol", protocol);
        settings.set("enable.ssl.certificate.verification", tls.verifies_server(tls_mode).to_string());
        let identification = if tls_mode == TlsMode::VerifyFull { "https" } else { "none" };
        settings.set("ssl.endpoint.identification.algorithm", identification);
        let (certificate, key) = tls.get_identity_paths()?.unzip();
        let names = ["ssl.ca.location", "ssl.certificate.location", "ssl.key.location"];
        for (name, path) in names.into_iter().zip([tls.get_root_certificate_path(), certificate, key]) {
            let Some(path) = path else { continue };
            tailrace_connector_api::read_file(path)?;
            settings.set(name, path);
        }
        Ok(Self { connection_name: connection.name.clone(), settings })
    }
}

/// Marks `error` as affecting the whole connection `name`.
pub fn to_connection_error(name: &str, error: Error) -> Error {
    error.context(if is_url(name) { name.to_owned() } else { format!("connection {name}") }).with_connection(name)
}
