#![no_main]

use tailrace_codec::text::{CopyTextDecoder, build_schema, encode};
use tailrace_model::{Column, DataType};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let decode = |bytes: &[u8]| {
        let columns = ["a", "b"].map(|name| Column { name: name.to_owned(), data_type: DataType::from_name("text") });
        let mut decoder = CopyTextDecoder::new(build_schema(&columns));
        decoder.push(bytes).ok()?.or_else(|| decoder.finish().ok()?)
    };
    if let Some(batch) = decode(bytes) {
        batch.columns().iter().for_each(|column| column.to_data().validate_full().unwrap());
        assert_eq!(decode(&encode(&batch)), Some(batch));
    }
});
