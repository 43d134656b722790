//! Client for ClickHouse's HTTP interface.

use std::sync::atomic::AtomicBool;
use std::time::Duration;

use futures::TryStreamExt;
use reqwest::{Certificate, Identity, RequestBuilder, Response, Url};
use tailrace_codec::text;
use tailrace_config::{Connection, TlsMode, tls};
use tailrace_connector_api::{RowBatchStream, read_file};
use tailrace_model::{Code, Column, DataType, Error, Result, TableName, find_cause, format_error_chain, truncate_text};

use crate::quote::quote_table_name;

const MIN_SERVER_VERSION: (u32, u32) = (22, 3);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Timeouts, overload, memory, the network, ZooKeeper, a table's lock, and a replica that lags behind an `ALTER`.
const TRANSIENT_ERROR_CODES: [u32; 16] = [3, 32, 33, 159, 202, 209, 210, 225, 241, 242, 252, 319, 394, 473, 517, 999];

/// `wait_end_of_query` makes an error set the HTTP status. The others prevent a settings profile from delaying,
/// dropping or changing rows. A staging table has one replica, so it could never reach a quorum.
const DEFAULT_SETTINGS: [(&str, &str); 5] = [
    ("wait_end_of_query", "1"),
    ("async_insert", "0"),
    ("insert_quorum", "0"),
    ("max_partitions_per_insert_block", "0"),
    ("transform_null_in", "1"),
];

pub struct ClickHouseClient {
    http: reqwest::Client,
    url: Url,
    user: String,
    password: Option<String>,
    uses_certificate_auth: bool,
    display_url: String,
    database: String,
    /// The database of the ledger and of staging.
    pub ledger_database: String,
    pub version: (u32, u32),
    pub is_initialized: AtomicBool,
}

impl ClickHouseClient {
    pub async fn connect(connection: &Connection) -> Result<Self> {
        let mut address = connection.address.clone();
        let tls = tls::TlsOptions::take_from_address(&mut address, &connection.settings)?;
        let ledger_database = connection.settings.take_ledger_schema(&mut address);
        let user = address.take_parameter("user").or(address.user.clone()).unwrap_or_else(|| "default".to_owned());
        let password = address.take_parameter("password").or(address.password.clone());
        address.check_no_unknown_parameters()?;
        let url_error = Error::usage("write the URL as clickhouse://user:password@host:8443/database, with one host");
        let [(host, port)] = &address.hosts[..] else { return Err(url_error) };
        let defaults_to_plaintext = tailrace_config::address::is_loopback(host) && tls.root_certificate.is_none();
        let mode = tls.mode.unwrap_or(if defaults_to_plaintext { TlsMode::Disable } else { TlsMode::VerifyFull });
        let (scheme, default_port) = if mode == TlsMode::Disable { ("http", 8123) } else { ("https", 8443) };
        let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
        let port = port.unwrap_or(default_port);
        let mut client = Self {
            url: format!("{scheme}://{host}:{port}/").parse().map_err(|_| url_error)?,
            http: build_http_client(&tls, mode)?,
            uses_certificate_auth: tls.certificate.is_some() && password.is_none(),
            user,
            password,
            display_url: address.to_string(),
            database: if address.path.is_empty() { "default" } else { &address.path }.to_owned(),
            ledger_database,
            version: (0, 0),
            is_initialized: AtomicBool::new(false),
        };

        // Sent without `DEFAULT_SETTINGS`, which an older server would reject instead of returning its version.
        let response = match client.request_version().await {
            // The certificate may only be for TLS, with a user that has no password.
            Err(error) if error.kind == tailrace_model::ErrorKind::Permanent && client.uses_certificate_auth => {
                client.uses_certificate_auth = false;
                client.request_version().await.map_err(|_| error)?
            }
            response => response?,
        };
        let version = response.text().await.map_err(|error| client.classify_transport_error(error))?;
        let version = version.trim();
        let mut numbers = version.split('.').map(str::parse);
        let message = match (numbers.next(), numbers.next()) {
            (Some(Ok(year)), Some(Ok(month))) if (year, month) >= MIN_SERVER_VERSION => {
                return Ok(Self { version: (year, month), ..client });
            }
            (Some(Ok(_)), _) => format!("this is ClickHouse {version}, and Tailrace needs 22.3 or later"),
            _ => "the server does not answer as ClickHouse's HTTP interface does; check the port".to_owned(),
        };
        Err(Error::permanent(message))
    }

    async fn request_version(&self) -> Result<Response> {
        self.send_request(self.build_request(&[]).body("SELECT version()").timeout(CONNECT_TIMEOUT)).await
    }

    pub fn qualify_name(&self, name: &TableName) -> TableName {
        TableName::new(name.schema.as_ref().unwrap_or(&self.database), &name.table)
    }

    /// Disables the drop size limit `setting_name`. Returns `None` before 23.12, which cannot set it per statement.
    pub fn build_limit_override<'a>(&self, setting_name: &'a str) -> Option<(&'a str, &'a str)> {
        (self.version >= (23, 12)).then_some((setting_name, "0"))
    }

    /// Returns the quoted, qualified name of `table` in the ledger database.
    pub fn quote_ledger_table(&self, table: &str) -> String {
        quote_table_name(&TableName::new(&self.ledger_database, table))
    }

    fn build_request(&self, parameters: &[(&str, &str)]) -> RequestBuilder {
        let mut url = self.url.clone();
        url.query_pairs_mut().extend_pairs(parameters);
        let request = self.http.post(url);
        match self.uses_certificate_auth {
            true => request.header("X-ClickHouse-SSL-Certificate-Auth", "on").header("X-ClickHouse-User", &self.user),
            false => request.basic_auth(&self.user, self.password.as_ref()),
        }
    }

    async fn send_request(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|error| self.classify_transport_error(error))?;
        let status = response.status();
        let code = response.headers().get("X-ClickHouse-Exception-Code");
        let code: Option<u32> = code.and_then(|code| code.to_str().ok()?.parse().ok());
        if status.is_success() && code.is_none() {
            return Ok(response);
        }
        let is_transient = code
            .map_or(status.is_server_error() || status.as_u16() == 408, |code| TRANSIENT_ERROR_CODES.contains(&code));
        let message = response.text().await.unwrap_or_default().replace('\n', " ");
        let message = if message.trim().is_empty() { status.to_string() } else { truncate_text(message.trim(), 600) };
        let code = match code {
            Some(60) => Some(Code::UnknownTable),
            Some(81) => Some(Code::UnknownDatabase),
            Some(359) => Some(Code::TableTooLargeToDrop),
            _ => None,
        };
        Err(if is_transient { Error::transient(message) } else { Error::permanent(message) }.with_code(code))
    }

    fn classify_transport_error(&self, error: reqwest::Error) -> Error {
        let is_connect_failure = error.is_connect() || self.version == (0, 0);
        let is_tls_error = find_cause::<native_tls::Error>(&error).is_some();
        let cause = format_error_chain(&error.without_url());
        match is_connect_failure {
            true if is_tls_error => Error::permanent(format!("{cause}; check sslmode and sslrootcert")),
            true => Error::unreachable(&self.display_url, cause),
            false => Error::transient(format!("the connection broke: {cause}")),
        }
    }

    pub async fn execute_with_settings(&self, statement: &str, settings: &[(&str, &str)]) -> Result<()> {
        let request = self.build_request(&[&DEFAULT_SETTINGS, settings].concat());
        self.send_request(request.body(statement.to_owned())).await.map(drop)
    }

    pub async fn execute(&self, statement: &str) -> Result<()> {
        self.execute_with_settings(statement, &[]).await
    }

    /// Inserts `rows` in RowBinary format. A table with deduplication accepts only the first insert with each `token`.
    pub async fn insert_rows(&self, into: &str, rows: &[u8], token: &str) -> Result<()> {
        let query = format!("INSERT INTO {into} FORMAT RowBinary");
        let deduplication_setting =
            if self.version >= (26, 2) { ("deduplicate_insert", "enable") } else { ("insert_deduplicate", "1") };
        let insert_parameters = [("query", &*query), deduplication_setting, ("insert_deduplication_token", token)];
        let body = zstd::bulk::compress(rows, 1).map_err(|error| Error::permanent(error.to_string()))?;
        let request = self.build_request(&[&DEFAULT_SETTINGS[..], &insert_parameters].concat());
        self.send_request(request.header("Content-Encoding", "zstd").body(body)).await.map(drop)
    }

    pub async fn stream_query(&self, query: &str, columns: &[Column]) -> Result<RowBatchStream> {
        let request = self.build_request(&DEFAULT_SETTINGS).body(format!("{query} FORMAT TabSeparated"));
        let chunks = self.send_request(request).await?.bytes_stream().map_err(|error| {
            Error::transient(format!("the connection broke: {}", format_error_chain(&error.without_url())))
        });
        Ok(text::CopyTextDecoder::new(text::build_schema(columns)).decode_stream(chunks))
    }

    /// Returns all rows of `query`, with NULL as an empty string.
    pub async fn query_rows<const N: usize>(&self, query: &str) -> Result<Vec<[String; N]>> {
        let columns = vec![Column::new("", DataType::from_name("text")); N];
        let batches: Vec<_> = self.stream_query(query, &columns).await?.try_collect().await?;
        let rows = batches.iter().flat_map(|row_batch| text::collect_rows(&row_batch.batch));
        Ok(rows.map(|mut row| std::array::from_fn(|index| row[index].take().unwrap_or_default())).collect())
    }

    pub async fn query_column(&self, query: &str) -> Result<Vec<String>> {
        Ok(self.query_rows::<1>(query).await?.concat())
    }

    pub async fn count_rows(&self, from: &str) -> Result<u64> {
        let count = self.query_column(&format!("SELECT count() FROM {from}")).await?.concat();
        count.parse().map_err(|_| Error::transient("the server's response to a row count query was truncated"))
    }
}

fn build_http_client(tls: &tls::TlsOptions, mode: TlsMode) -> Result<reqwest::Client> {
    let build_tls_error = |error| Error::usage(format!("cannot read the TLS files: {}", format_error_chain(&error)));
    let mut builder = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    // Servers close an idle connection after three seconds.
    builder = builder.connect_timeout(CONNECT_TIMEOUT).pool_idle_timeout(Duration::from_secs(2));
    builder = builder.tls_danger_accept_invalid_certs(!tls.verifies_server(mode));
    builder = builder.tls_danger_accept_invalid_hostnames(mode != TlsMode::VerifyFull);
    // Loading the system's CA certificates takes longer than a small load.
    let ca_path = tls.get_root_certificate_path();
    if ca_path.is_some() || mode == TlsMode::Disable {
        let ca_certificates = ca_path.map(read_file).transpose()?.map(|pem| Certificate::from_pem_bundle(&pem));
        builder = builder.tls_certs_only(ca_certificates.transpose().map_err(build_tls_error)?.unwrap_or_default());
    }
    if let Some((certificate, key)) = tls.get_identity_paths()? {
        let identity = Identity::from_pkcs8_pem(&read_file(certificate)?, &read_file(key)?);
        builder = builder.identity(identity.map_err(build_tls_error)?);
    }
    builder.build().map_err(build_tls_error)
}
