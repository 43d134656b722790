//! A segment's HTTP request.

use tailrace_model::limits::MAX_ROW_BYTES;

/// Real requests are under 1 KiB.
pub const MAX_HEADER_BYTES: usize = 16 << 10;

#[derive(Debug, PartialEq)]
pub struct SegmentRequest {
    pub path: String,
    /// `None` in a push request, which has no session header.
    pub session_id: Option<String>,
    /// The transaction, command and scan number, which all the segments of one scan share.
    pub scan_id: String,
    pub segment_id: u32,
    /// Set in a push request.
    pub block: Option<BlockHeader>,
    /// The length of the request line and headers, in bytes.
    pub header_length: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BlockHeader {
    /// Starts at 1 for each segment.
    pub sequence_number: u64,
    pub content_length: usize,
    /// Whether the block only signals that the segment has finished (`X-GP-DONE`).
    pub is_last: bool,
    /// Whether the segment sends the body only after a `100 Continue` response.
    pub expects_continue: bool,
}

#[derive(Debug, PartialEq)]
pub enum RequestParseResult {
    Incomplete,
    Invalid,
    Complete(SegmentRequest),
}

pub fn parse(bytes: &[u8]) -> RequestParseResult {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut http_request = httparse::Request::new(&mut headers);
    match http_request.parse(bytes) {
        Ok(httparse::Status::Partial) if bytes.len() < MAX_HEADER_BYTES => RequestParseResult::Incomplete,
        Ok(httparse::Status::Complete(header_length)) => parse_segment_headers(&http_request, header_length)
            .map_or(RequestParseResult::Invalid, RequestParseResult::Complete),
        _ => RequestParseResult::Invalid,
    }
}

fn parse_segment_headers(http_request: &httparse::Request, header_length: usize) -> Option<SegmentRequest> {
    let header = |name: &str| {
        let header = http_request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?;
        str::from_utf8(header.value).ok()
    };
    let block = match (http_request.method?, header("X-GP-PROTO")?) {
        // Protocol 0 has no frames, so a pull could not distinguish a broken connection from the end of the data.
        ("GET", "1") => None,
        ("POST", "0") => Some(BlockHeader {
            sequence_number: header("X-GP-SEQ")?.parse().ok()?,
            content_length: header("Content-Length")?.parse().ok().filter(|length| *length <= MAX_ROW_BYTES)?,
            is_last: header("X-GP-DONE").is_some(),
            expects_continue: header("Expect").is_some(),
        }),
        _ => return None,
    };
    Some(SegmentRequest {
        block,
        header_length,
        path: http_request.path?.to_owned(),
        session_id: header("X-GP-SESSION-ID").map(str::to_owned),
        scan_id: [header("X-GP-XID")?, header("X-GP-CID")?, header("X-GP-SN")?].join("/"),
        segment_id: header("X-GP-SEGMENT-ID")?.parse().ok()?,
    })
}
