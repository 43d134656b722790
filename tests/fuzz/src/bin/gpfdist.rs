#![no_main]

use tailrace_gpfdist::request::{RequestParseResult, parse};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let RequestParseResult::Complete(request) = parse(bytes) {
        let text = String::from_utf8_lossy(bytes);
        assert!(text.contains(&request.path) && text.contains(&request.session_id.unwrap_or_default()));
    }
});
