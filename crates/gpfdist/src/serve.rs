//! Handles connections from segments. Each carries one pull request, or any number of push requests.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::request::{self, BlockHeader, RequestParseResult, SegmentRequest};
use crate::{Endpoint, EndpointRegistry};

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout for reading a block's body. A segment abandons a block after five minutes.
const BLOCK_TIMEOUT: Duration = Duration::from_mins(5);

const CONTINUE_RESPONSE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";
const OK_RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";
const BAD_REQUEST_RESPONSE: &[u8] = b"HTTP/1.0 400 Bad Request\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
const NOT_FOUND_RESPONSE: &[u8] = b"HTTP/1.0 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

trait Socket: AsyncRead + AsyncWrite + Unpin {}
impl<S: AsyncRead + AsyncWrite + Unpin> Socket for S {}

pub async fn accept_connections(listener: TcpListener, tls: Option<TlsAcceptor>, endpoints: Arc<EndpointRegistry>) {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => drop(tokio::spawn(handle_connection(socket, tls.clone(), endpoints.clone()))),
            Err(error) => {
                tracing::warn!("cannot accept a segment's connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn handle_connection(socket: TcpStream, tls: Option<TlsAcceptor>, endpoints: Arc<EndpointRegistry>) {
    let serve_future = async {
        socket.set_nodelay(true)?;
        let Some(tls) = tls else { return serve_requests(socket, &endpoints).await };
        serve_requests(timeout(REQUEST_TIMEOUT, tls.accept(socket)).await??, &endpoints).await
    };
    if let Err(error) = serve_future.await {
        tracing::debug!("a gpfdist connection ended early: {error}");
    }
}

async fn serve_requests(mut socket: impl Socket, endpoints: &EndpointRegistry) -> io::Result<()> {
    let mut buffer = BytesMut::with_capacity(2048);
    let final_response = loop {
        // A segment reconnects if its idle connection has been closed.
        let Some(request) = timeout(REQUEST_TIMEOUT, read_request(&mut socket, &mut buffer)).await?? else {
            break BAD_REQUEST_RESPONSE;
        };
        let endpoint = crate::lock_mutex(endpoints).get(&request.path).cloned();
        match (endpoint, request.block) {
            (Some(Endpoint::Read(stream)), None) if stream.admit_request(&request) => {
                break stream.serve_segment(&mut socket).await.map(|()| b"")?;
            }
            (Some(Endpoint::Write(queue)), Some(block)) => {
                let rows = timeout(BLOCK_TIMEOUT, read_block(&mut socket, &mut buffer, block)).await??.freeze();
                if !block.is_last && !queue.enqueue_block(request.segment_id, block.sequence_number, rows).await {
                    break BAD_REQUEST_RESPONSE;
                }
                socket.write_all(OK_RESPONSE).await?;
                socket.flush().await?;
            }
            _ => break NOT_FOUND_RESPONSE,
        }
    };
    socket.write_all(final_response).await?;
    socket.shutdown().await
}

async fn read_request(socket: &mut impl Socket, buffer: &mut BytesMut) -> io::Result<Option<SegmentRequest>> {
    loop {
        buffer.reserve(2048);
        let bytes_read = socket.read_buf(buffer).await?;
        match request::parse(buffer) {
            RequestParseResult::Complete(request) => {
                buffer.advance(request.header_length);
                return Ok(Some(request));
            }
            RequestParseResult::Incomplete if bytes_read > 0 => {}
            _ => return Ok(None),
        }
    }
}

async fn read_block(socket: &mut impl Socket, buffer: &mut BytesMut, block: BlockHeader) -> io::Result<BytesMut> {
    if block.expects_continue {
        socket.write_all(CONTINUE_RESPONSE).await?;
        socket.flush().await?;
    }
    buffer.reserve(block.content_length);
    while let remaining_bytes @ 1.. = block.content_length.saturating_sub(buffer.len()) {
        if socket.read_buf(&mut buffer.limit(remaining_bytes)).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(buffer.split_to(block.content_length))
}
