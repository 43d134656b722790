//! Serves rows that segments pull. The response is an HTTP header followed by frames, each with a type byte, a
//! big-endian length and a payload.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use tailrace_model::Result;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::watch;

use crate::request::SegmentRequest;
use crate::serve::REQUEST_TIMEOUT;
use crate::{Endpoint, ExternalLocation, GpfdistServer, QUEUE_CAPACITY};

/// Hard-coded because Greenplum matches `X-GP-PROTO` case-sensitively, and without a match loads the frames as data.
const OK_RESPONSE_HEADER: &[u8] =
    b"HTTP/1.0 200 OK\r\nContent-Type: text/plain\r\nX-GP-PROTO: 1\r\nConnection: close\r\n\r\n";

pub struct ReadStream {
    session_id: String,
    receiver: async_channel::Receiver<Bytes>,
    state: watch::Sender<ReadStreamState>,
}

#[derive(Default)]
struct ReadStreamState {
    scan_id: Option<String>,
    segment_ids: HashSet<u32>,
    is_complete: bool,
    is_dropped: bool,
}

impl ReadStream {
    /// Returns whether `request` is accepted. The first request sets the scan id, and each segment is accepted once.
    pub fn admit_request(&self, request: &SegmentRequest) -> bool {
        request.session_id.as_ref() == Some(&self.session_id)
            && self.state.send_if_modified(|state| {
                *state.scan_id.get_or_insert_with(|| request.scan_id.clone()) == request.scan_id
                    && state.segment_ids.insert(request.segment_id)
            })
    }

    pub async fn serve_segment(&self, socket: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let mut state = self.state.subscribe();
        // A segment that has stopped reading must not keep its connection open after the endpoint is dropped.
        let drop_timeout = async {
            drop(state.wait_for(|state| state.is_dropped).await);
            tokio::time::sleep(REQUEST_TIMEOUT).await;
            Err(io::ErrorKind::TimedOut.into())
        };
        tokio::select! { result = self.write_response(socket) => result, result = drop_timeout => result }
    }

    async fn write_response(&self, socket: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        socket.write_all(OK_RESPONSE_HEADER).await?;
        socket.flush().await?;
        while let Ok(rows) = self.receiver.recv().await {
            write_frame(socket, b'D', &rows).await?;
        }
        let is_complete = self.state.borrow().is_complete;
        let (frame_type, body) = if is_complete { (b'D', "") } else { (b'E', "Tailrace abandoned this load") };
        write_frame(socket, frame_type, body.as_bytes()).await
    }
}

async fn write_frame(socket: &mut (impl AsyncWrite + Unpin), frame_type: u8, body: &[u8]) -> io::Result<()> {
    let [a, b, c, d] = u32::try_from(body.len()).map_err(io::Error::other)?.to_be_bytes();
    socket.write_all_buf(&mut Buf::chain(&[frame_type, a, b, c, d][..], body)).await?;
    socket.flush().await
}

/// The endpoint that serves rows to one statement. Dropping it before [`ReadEndpoint::finish`] fails that statement.
pub struct ReadEndpoint {
    location: ExternalLocation,
    sender: async_channel::Sender<Bytes>,
    stream: Arc<ReadStream>,
}

impl GpfdistServer {
    /// Creates an endpoint for the session `session_id` of a cluster that this process reaches from `local_address`.
    pub fn create_read_endpoint(&self, session_id: &str, local_address: IpAddr) -> Result<ReadEndpoint> {
        let (sender, receiver) = async_channel::bounded(QUEUE_CAPACITY);
        let stream = Arc::new(ReadStream { session_id: session_id.to_owned(), receiver, state: Default::default() });
        let location = self.register_endpoint(local_address, Endpoint::Read(stream.clone()))?;
        Ok(ReadEndpoint { location, sender, stream })
    }
}

impl ReadEndpoint {
    pub fn location(&self) -> &ExternalLocation {
        &self.location
    }

    /// Sends `rows`, which must be complete rows, to the first segment that is ready.
    pub async fn send(&self, rows: Bytes) {
        // An empty frame would end the data. The channel cannot close, since `self.stream` holds the receiver.
        if !rows.is_empty() {
            let _ = self.sender.send(rows).await;
        }
    }

    /// Marks the data as complete. The endpoint must outlive the statement, since a segment may not have connected yet.
    pub fn finish(&self) {
        self.stream.state.send_modify(|state| state.is_complete = true);
        self.sender.close();
    }
}

impl Drop for ReadEndpoint {
    fn drop(&mut self) {
        self.stream.state.send_modify(|state| state.is_dropped = true);
    }
}
