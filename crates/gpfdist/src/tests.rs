use std::net::Ipv4Addr;

use proptest::prelude::*;
use proptest::test_runner::{Config as Cases, RngSeed};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::*;

const EXPECTED_HEADER: &str =
    "HTTP/1.0 200 OK\r\nContent-Type: text/plain\r\nX-GP-PROTO: 1\r\nConnection: close\r\n\r\n";

fn start_read_endpoint() -> ReadEndpoint {
    GpfdistServer::start(GpfdistConfig::default())
        .unwrap()
        .create_read_endpoint("7", Ipv4Addr::LOCALHOST.into())
        .unwrap()
}

fn build_request(path: &str, segment_id: u32) -> String {
    format!(
        "GET {path} HTTP/1.1\r\nX-GP-PROTO: 1\r\nX-GP-XID: 9\r\nX-GP-CID: 2\r\nX-GP-SN: 0\r\n\
         X-GP-SEGMENT-ID: {segment_id}\r\nX-GP-SEGMENT-COUNT: 2\r\nX-GP-SESSION-ID: 7\r\n\r\n"
    )
}

async fn send_request(location: &ExternalLocation, request: &str) -> TcpStream {
    let mut socket = TcpStream::connect(location.to_string().trim_start_matches("gpfdist://")).await.unwrap();
    socket.write_all(request.as_bytes()).await.unwrap();
    socket
}

async fn read_response(mut socket: TcpStream) -> String {
    let mut response = String::new();
    socket.read_to_string(&mut response).await.unwrap();
    response
}

#[tokio::test]
async fn late_segment_receives_only_end_frame() {
    let endpoint = start_read_endpoint();
    endpoint.send("a\n".into()).await;
    endpoint.send("".into()).await;
    endpoint.send("bc\n".into()).await;
    endpoint.finish();
    let first_response =
        read_response(send_request(endpoint.location(), &build_request(&endpoint.location().path, 0)).await).await;
    assert_eq!(first_response, format!("{EXPECTED_HEADER}D\0\0\0\x02a\nD\0\0\0\x03bc\nD\0\0\0\0"));
    assert_eq!(
        read_response(send_request(endpoint.location(), &build_request(&endpoint.location().path, 1)).await).await,
        format!("{EXPECTED_HEADER}D\0\0\0\0")
    );
}

#[tokio::test]
async fn dropped_read_endpoint_sends_error_frame() {
    let endpoint = start_read_endpoint();
    let mut socket = send_request(endpoint.location(), &build_request(&endpoint.location().path, 0)).await;
    socket.read_exact(&mut [0; EXPECTED_HEADER.len()]).await.unwrap();
    endpoint.send("a\n".into()).await;
    drop(endpoint);
    assert_eq!(read_response(socket).await, "D\0\0\0\x02a\nE\0\0\0\x1cTailrace abandoned this load");
}

#[tokio::test]
async fn read_endpoint_rejects_mismatched_requests() {
    let endpoint = start_read_endpoint();
    let mut accepted_socket = send_request(endpoint.location(), &build_request(&endpoint.location().path, 0)).await;
    accepted_socket.read_exact(&mut [0; EXPECTED_HEADER.len()]).await.unwrap();
    let valid_request = build_request(&endpoint.location().path, 1);
    let invalid_requests = [
        (build_request("/guess", 1), "404"),
        (build_request(&endpoint.location().path, 0), "404"),
        (valid_request.replace("SESSION-ID: 7", "SESSION-ID: 8"), "404"),
        (valid_request.replace("CID: 2", "CID: 3"), "404"),
        (valid_request.replace("PROTO: 1", "PROTO: 0"), "400"),
        (valid_request.replace("GET", "POST"), "400"),
        (format!("GET {} HTTP/1.1\r\n\r\n", endpoint.location().path), "400"),
    ];
    for (request, expected_status) in invalid_requests {
        let response = read_response(send_request(endpoint.location(), &request).await).await;
        assert!(
            response.starts_with(&format!("HTTP/1.0 {expected_status}")) && response.ends_with("\r\n\r\n"),
            "{request}: {response}"
        );
    }
}

#[tokio::test]
async fn resent_block_is_enqueued_once() {
    let endpoint = GpfdistServer::start(GpfdistConfig::default())
        .unwrap()
        .create_write_endpoint(Ipv4Addr::LOCALHOST.into())
        .unwrap();
    let blocks = [(0, 1, "", 200), (0, 2, "a\n", 200), (0, 2, "a\n", 200), (1, 1, "b\n", 200), (0, 4, "d\n", 400)];
    for (segment_id, sequence_number, rows, expected_status) in blocks {
        let headers = format!("PROTO: 0\r\nX-GP-SEQ: {sequence_number}\r\nContent-Length: {}", rows.len());
        let request =
            build_request(&endpoint.location().path, segment_id).replace("GET", "POST").replace("PROTO: 1", &headers);
        let mut response = [0; 12];
        send_request(endpoint.location(), &(request + rows)).await.read_exact(&mut response).await.unwrap();
        assert!(response.ends_with(expected_status.to_string().as_bytes()));
    }
    endpoint.finish();
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| endpoint.blocks().try_recv().ok())), ["a\n", "b\n"]);
}

#[tokio::test]
async fn remote_plaintext_is_rejected_by_default() {
    let listen = Some((Ipv4Addr::UNSPECIFIED, 0).into());
    assert!(
        GpfdistServer::start(GpfdistConfig { listen, ..GpfdistConfig::default() })
            .err()
            .unwrap()
            .message
            .contains("--gpfdist-no-tls")
    );
}

#[test]
fn advertised_address_defaults_to_bound_port() {
    let cases = [
        ("etl", "etl:81"),
        ("etl:90", "etl:90"),
        ("10.0.0.5", "10.0.0.5:81"),
        ("fd00::5", "[fd00::5]:81"),
        ("[fd00::5]", "[fd00::5]:81"),
        ("[fd00::5]:90", "[fd00::5]:90"),
    ];
    for (advertised, expected) in cases {
        assert_eq!(add_default_port(advertised, 81), expected);
    }
}

#[test]
fn oversized_request_is_invalid() {
    let request = format!("GET / HTTP/1.1\r\nA: {}", "a".repeat(request::MAX_HEADER_BYTES));
    assert_eq!(request::parse(request.as_bytes()), request::RequestParseResult::Invalid);
}

proptest! {
    #![proptest_config(Cases { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Cases::default() })]

    #[test]
    fn corrupted_request_yields_only_fields_present_in_input(edits in prop::collection::vec((any::<prop::sample::Index>(), 0..3_usize, prop::collection::vec(any::<u8>(), 0..3)), 1..4)) {
        let mut bytes = build_request("/secret", 0).into_bytes();
        for (position, removed_count, inserted_bytes) in edits {
            let position = position.index(bytes.len());
            bytes.splice(position..(position + removed_count).min(bytes.len()), inserted_bytes);
        }
        if let request::RequestParseResult::Complete(request) = request::parse(&bytes) {
            let text = String::from_utf8_lossy(&bytes);
            prop_assert!(text.contains(&request.path) && text.contains(&request.session_id.unwrap_or_default()) && text.to_uppercase().contains("X-GP-PROTO"));
        }
    }
}
