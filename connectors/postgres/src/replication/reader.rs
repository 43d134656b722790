//! Reads a replication slot, and reports to the server what has been committed.

use std::io;
use std::ops::ControlFlow;
use std::time::Duration;

use async_trait::async_trait;
use bytes::{Buf, BufMut, BytesMut};
use postgres_protocol::message::backend::Message;
use tailrace_connector_api::{LogEventHandler, LogReader};
use tailrace_model::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::connection::{
    HEADER_BYTES, ReplicationConnection, Transport, convert_io_error, convert_server_error, measure_message,
};
use super::pgoutput::PgoutputDecoder;

/// Well below any usable `wal_sender_timeout`. Each status also asks for the server's position.
const STATUS_INTERVAL: Duration = Duration::from_millis(250);
const READ_BUFFER_BYTES: usize = 256 << 10;
/// The server sends each change separately. After a shorter read than this, the reader lets some accumulate, so that
/// neither side pays for a wakeup per change.
const MIN_UNDELAYED_READ_BYTES: usize = 64 << 10;
const READ_DELAY: Duration = Duration::from_millis(1);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct SlotReader {
    stream: ReadHalf<Box<dyn Transport>>,
    received: BytesMut,
    delays_read: bool,
    decoder: PgoutputDecoder,
    /// Dropping it ends `status_task`, and with that the session.
    acknowledged_lsn: watch::Sender<i64>,
    status_task: JoinHandle<io::Result<()>>,
}

impl SlotReader {
    /// `connection` has run `START_REPLICATION`.
    pub fn new(connection: ReplicationConnection, decoder: PgoutputDecoder) -> Self {
        let (stream, writer) = tokio::io::split(connection.stream);
        let (acknowledged_lsn, receiver) = watch::channel(0);
        let status_task = tokio::spawn(send_statuses(writer, receiver));
        Self { stream, received: connection.received, delays_read: false, decoder, acknowledged_lsn, status_task }
    }
}

/// Runs beside the reader, so that the server does not time out while the target commits.
async fn send_statuses(mut writer: WriteHalf<Box<dyn Transport>>, mut lsn: watch::Receiver<i64>) -> io::Result<()> {
    let mut is_open = true;
    while is_open {
        is_open = !matches!(tokio::time::timeout(STATUS_INTERVAL, lsn.changed()).await, Ok(Err(_)));
        let mut message = vec![b'd', 0, 0, 0, 38, b'r'];
        // The written, flushed and applied positions, the client's clock, and a request for a reply.
        [*lsn.borrow(); 3].into_iter().chain([0]).for_each(|value| message.put_i64(value));
        message.push(1);
        writer.write_all(&message).await?;
        writer.flush().await?;
    }
    // Terminate.
    writer.write_all(b"X\0\0\0\x04").await?;
    writer.flush().await
}

#[async_trait]
impl LogReader for SlotReader {
    async fn read_events(&mut self, handler: &mut LogEventHandler<'_>) -> Result<()> {
        if measure_message(&self.received).is_none() {
            if self.delays_read {
                tokio::time::sleep(READ_DELAY).await;
            }
            self.received.reserve(READ_BUFFER_BYTES);
            let mut byte_count = self.stream.read_buf(&mut self.received).await.map_err(convert_io_error)?;
            if byte_count == 0 {
                return Err(convert_io_error(io::ErrorKind::UnexpectedEof.into()));
            }
            // TLS returns one record at a time.
            while byte_count < READ_BUFFER_BYTES
                && let Some(Ok(count @ 1..)) =
                    futures::FutureExt::now_or_never(self.stream.read_buf(&mut self.received))
            {
                byte_count += count;
            }
            self.delays_read = byte_count < MIN_UNDELAYED_READ_BYTES;
        }
        while let Some(length) = measure_message(&self.received) {
            let flow = match self.received[0] {
                b'd' => self.decoder.decode_message(&self.received[HEADER_BYTES..length], handler)?,
                b'E' if let Ok(Some(Message::ErrorResponse(body))) = Message::parse(&mut self.received.clone()) => {
                    return Err(convert_server_error(&body));
                }
                // A notice or a parameter's new value.
                b'N' | b'S' => ControlFlow::Continue(()),
                _ => return Err(convert_io_error(io::Error::other("the server has ended the stream"))),
            };
            self.received.advance(length);
            if flow.is_break() {
                break;
            }
        }
        Ok(())
    }

    async fn acknowledge(&mut self, offset: i64) -> Result<()> {
        self.acknowledged_lsn.send_replace(offset);
        Ok(())
    }

    async fn close(self: Box<Self>) {
        let Self { mut stream, acknowledged_lsn, status_task, .. } = *self;
        drop(acknowledged_lsn);
        // The server closes the connection once it has processed the last status.
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
        status_task.abort();
    }
}
