//! A connection in replication mode, which the driver does not have.

use std::io;

use bytes::{Buf, BytesMut};
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::backend::{ErrorResponseBody, Message};
use postgres_protocol::message::frontend;
use tailrace_model::{Error, ErrorKind, Result};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};

use crate::client::{Client, classify_sqlstate};

/// A type byte, and a length that includes itself.
pub const HEADER_BYTES: usize = 5;

pub trait Transport: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Transport for T {}

pub struct ReplicationConnection {
    pub stream: Box<dyn Transport>,
    pub received: BytesMut,
}

pub fn convert_io_error(error: io::Error) -> Error {
    Error::transient(format!("the replication connection broke: {error}"))
}

/// Returns the length of the first message in `bytes`, if all of it is there.
#[inline]
pub fn measure_message(bytes: &[u8]) -> Option<usize> {
    let [_, length @ ..] = *bytes.first_chunk::<HEADER_BYTES>()?;
    Some(1 + u32::from_be_bytes(length) as usize).filter(|length| *length <= bytes.len())
}

pub fn convert_server_error(body: &ErrorResponseBody) -> Error {
    let find_field = |field_type: u8| {
        let field = body.fields().find(|field| Ok(field.type_() == field_type)).ok().flatten();
        field.map(|field| String::from_utf8_lossy(field.value_bytes()).into_owned())
    };
    let kind = match find_field(b'C').unwrap_or_default().as_str() {
        // The slot is active.
        "55006" => ErrorKind::Busy,
        code => classify_sqlstate(code),
    };
    Error::new(kind, Vec::from_iter(b"MDH".iter().copied().filter_map(find_field)).join(". "))
}

impl ReplicationConnection {
    /// Connects to the server of `client`, with the same settings. `role` ends the session's `application_name`.
    pub async fn connect(client: &Client, role: &str) -> Result<Self> {
        let (config, ssl_mode) = client.config.get_connected_host();
        let application_name = format!("{} {role}", client.application_name);
        let connect = async {
            let stream = open_transport(client, config, ssl_mode).await.map_err(convert_io_error)?;
            let mut connection = Self { stream, received: BytesMut::new() };
            connection.log_in(config, &application_name).await.map(|()| connection)
        };
        let connected = tokio::time::timeout(client.config.connect_timeout, connect).await;
        let mut connection = connected.map_err(|_| convert_io_error(io::ErrorKind::TimedOut.into()))??;
        // Creating a slot waits for the open transactions. It holds no table's lock, so it blocks none of them.
        connection.query(&(client.build_session_settings_sql() + "SET lock_timeout = 0")).await?;
        Ok(connection)
    }

    async fn log_in(&mut self, config: &Config, application_name: &str) -> Result<()> {
        let user = config.get_user().unwrap_or_default();
        let password = config.get_password().unwrap_or_default();
        let parameters = [
            ("user", user),
            ("database", config.get_dbname().unwrap_or_default()),
            ("replication", "database"),
            ("application_name", application_name),
            ("client_encoding", "UTF8"),
        ];
        let parameters = parameters.into_iter().chain(config.get_options().map(|options| ("options", options)));
        self.send(|out| frontend::startup_message(parameters, out)).await?;
        let mut scram = ScramSha256::new(password, ChannelBinding::unsupported());
        loop {
            match self.receive().await? {
                Some(Message::AuthenticationCleartextPassword) => {
                    self.send(|out| frontend::password_message(password, out)).await?
                }
                Some(Message::AuthenticationMd5Password(body)) => {
                    let hash = md5_hash(user.as_bytes(), password, body.salt());
                    self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
                }
                Some(Message::AuthenticationSasl(_)) => {
                    self.send(|out| frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)).await?;
                }
                Some(Message::AuthenticationSaslContinue(body)) => {
                    self.send(|out| {
                        scram.update(body.data()).and_then(|()| frontend::sasl_response(scram.message(), out))
                    })
                    .await?;
                }
                Some(Message::AuthenticationSaslFinal(body)) => scram.finish(body.data()).map_err(convert_io_error)?,
                Some(Message::ReadyForQuery(_)) => return Ok(()),
                _ => {}
            }
        }
    }

    async fn send(&mut self, encode: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let mut message = BytesMut::new();
        encode(&mut message).map_err(convert_io_error)?;
        self.stream.write_all(&message).await.map_err(convert_io_error)?;
        self.stream.flush().await.map_err(convert_io_error)
    }

    /// Returns `None` for `CopyBothResponse`, which the protocol library does not parse.
    async fn receive(&mut self) -> Result<Option<Message>> {
        let length = loop {
            match measure_message(&self.received) {
                Some(length) => break length,
                None if self.stream.read_buf(&mut self.received).await.map_err(convert_io_error)? > 0 => {}
                None => return Err(convert_io_error(io::ErrorKind::UnexpectedEof.into())),
            }
        };
        if self.received[0] == b'W' {
            self.received.advance(length);
            return Ok(None);
        }
        match Message::parse(&mut self.received).map_err(convert_io_error)? {
            Some(Message::ErrorResponse(body)) => Err(convert_server_error(&body)),
            message => Ok(message),
        }
    }

    /// Returns the values of the last row. After `START_REPLICATION`, the connection carries the log instead.
    pub async fn query(&mut self, sql: &str) -> Result<Vec<String>> {
        self.send(|out| frontend::query(sql, out)).await?;
        let mut values = Vec::new();
        loop {
            match self.receive().await? {
                None | Some(Message::ReadyForQuery(_)) => return Ok(values),
                Some(Message::DataRow(row)) => {
                    let texts = row.ranges().map(|range| {
                        String::from_utf8(row.buffer()[range.unwrap_or_default()].to_vec()).map_err(io::Error::other)
                    });
                    values = texts.collect().map_err(convert_io_error)?;
                }
                _ => {}
            }
        }
    }

    /// Returns once the server has ended the session, and so has dropped its temporary slot.
    pub async fn close(mut self) {
        let mut message = BytesMut::new();
        frontend::terminate(&mut message);
        let _ = self.stream.write_all(&message).await;
        while self.receive().await.is_ok() {}
    }
}

async fn open_transport(client: &Client, config: &Config, ssl_mode: SslMode) -> io::Result<Box<dyn Transport>> {
    let port = config.get_ports()[0];
    let host = match &config.get_hosts()[0] {
        Host::Unix(directory) => {
            return Ok(Box::new(UnixStream::connect(directory.join(format!(".s.PGSQL.{port}"))).await?));
        }
        Host::Tcp(host) => host,
    };
    let mut stream = TcpStream::connect((host.as_str(), port)).await?;
    stream.set_nodelay(true)?;
    if ssl_mode == SslMode::Disable {
        return Ok(Box::new(stream));
    }
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    stream.write_all(&request).await?;
    match stream.read_u8().await? {
        b'S' => Ok(Box::new(client.config.tls.start_session(host, stream).await.map_err(io::Error::other)?)),
        _ if ssl_mode == SslMode::Prefer => Ok(Box::new(stream)),
        _ => Err(io::Error::other("the server does not support TLS")),
    }
}
