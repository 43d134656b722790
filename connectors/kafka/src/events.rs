//! A consumer's events and its messages' headers, through librdkafka's C interface.

#![allow(unsafe_code, reason = "the rdkafka crate drops the offset of an end-of-partition event")]

use std::ffi::CStr;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::bindings as c;
use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode as Code;
use tailrace_connector_api::Message;
use tailrace_model::Partition;

use crate::client::NativeConsumer;

pub struct EventQueue {
    raw: NonNull<c::rd_kafka_queue_t>,
    /// Must outlive `raw`.
    _client: Arc<NativeConsumer>,
}

pub enum ConsumerEvent<'a> {
    Message(Message<'a>, &'a c::rd_kafka_message_t),
    /// The partition has no more messages below the offset.
    PartitionEof(Partition, i64),
    Error(Code),
    Other,
}

impl EventQueue {
    pub fn new(client: &Arc<NativeConsumer>) -> Self {
        // SAFETY: the client is alive, and the handle is destroyed once, on drop.
        let raw = unsafe { c::rd_kafka_queue_get_consumer(client.client().native_ptr()) };
        Self { raw: NonNull::new(raw).expect("a client with a group has a queue"), _client: client.clone() }
    }

    /// Passes the next event to `handle`. Returns `None` if `timeout` expires first.
    pub fn poll<T>(&self, timeout: Duration, handle: impl FnOnce(ConsumerEvent<'_>) -> T) -> Option<T> {
        // SAFETY: the queue is alive, and `handle` cannot keep what it borrows from the event.
        unsafe {
            let event = NonNull::new(c::rd_kafka_queue_poll(self.raw.as_ptr(), timeout.as_millis() as i32))?;
            let result = handle(read_event(event.as_ptr()));
            c::rd_kafka_event_destroy(event.as_ptr());
            Some(result)
        }
    }
}

impl Drop for EventQueue {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle afterwards.
        unsafe { c::rd_kafka_queue_destroy(self.raw.as_ptr()) }
    }
}

/// # Safety
///
/// `event` must stay alive for `'a`.
unsafe fn read_event<'a>(event: *mut c::rd_kafka_event_t) -> ConsumerEvent<'a> {
    // SAFETY: a message lives as long as its event, and its key and payload are null or have the stated lengths.
    unsafe {
        match c::rd_kafka_event_type(event) {
            c::RD_KAFKA_EVENT_FETCH => {
                let Some(raw) = c::rd_kafka_event_message_next(event).as_ref() else { return ConsumerEvent::Other };
                if Code::from(raw.err) != Code::NoError {
                    return ConsumerEvent::Error(raw.err.into());
                }
                let to_slice = |data: *mut u8, length| (!data.is_null()).then(|| slice::from_raw_parts(data, length));
                let message = Message {
                    partition: raw.partition as Partition,
                    offset: raw.offset,
                    timestamp: Some(c::rd_kafka_message_timestamp(raw, ptr::null_mut())).filter(|time| *time != -1),
                    leader_epoch: Some(c::rd_kafka_message_leader_epoch(raw)).filter(|epoch| *epoch >= 0),
                    key: to_slice(raw.key.cast(), raw.key_len),
                    aggregate: None,
                    value: to_slice(raw.payload.cast(), raw.len),
                };
                ConsumerEvent::Message(message, raw)
            }
            c::RD_KAFKA_EVENT_ERROR => match Code::from(c::rd_kafka_event_error(event)) {
                Code::PartitionEOF => {
                    let end = c::rd_kafka_event_topic_partition(event);
                    let Some(&c::rd_kafka_topic_partition_t { partition, offset, .. }) = end.as_ref() else {
                        return ConsumerEvent::Other;
                    };
                    c::rd_kafka_topic_partition_destroy(end);
                    ConsumerEvent::PartitionEof(partition as Partition, offset)
                }
                code => ConsumerEvent::Error(code),
            },
            _ => ConsumerEvent::Other,
        }
    }
}

/// Returns the value of the last header called `name`. The rdkafka crate panics at a name that is not UTF-8.
pub fn find_header<'a>(message: &'a c::rd_kafka_message_t, name: &str) -> Option<&'a [u8]> {
    let mut headers = ptr::null_mut();
    // SAFETY: the message owns its headers, and nothing changes them.
    let code = Code::from(unsafe { c::rd_kafka_message_headers(message, &mut headers) });
    if code == Code::NoError { unsafe { find_last_value(headers, name) } } else { None }
}

/// # Safety
///
/// `list` must stay alive and unchanged for `'a`.
unsafe fn find_last_value<'a>(list: *const c::rd_kafka_headers_t, header_name: &str) -> Option<&'a [u8]> {
    let mut name = ptr::null();
    let mut value = ptr::null();
    let mut size = 0;
    let mut index = 0;
    let mut last_match = None;
    // SAFETY: a successful call returns a NUL-terminated name, and a value that is null or has `size` bytes.
    unsafe {
        while Code::from(c::rd_kafka_header_get_all(list, index, &mut name, &mut value, &mut size)) == Code::NoError {
            if CStr::from_ptr(name).to_bytes() == header_name.as_bytes() {
                last_match = if value.is_null() { None } else { Some(slice::from_raw_parts(value.cast::<u8>(), size)) };
            }
            index += 1;
        }
    }
    last_match
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_last_value_after_non_utf8_header_name() {
        // SAFETY: each name and value is NUL-terminated, and no value is used after the list is destroyed.
        unsafe {
            let headers = c::rd_kafka_headers_new(3);
            for (name, value) in [(c"type", c"old"), (c"\xff", c"other"), (c"type", c"new")] {
                c::rd_kafka_header_add(headers, name.as_ptr(), -1, value.as_ptr().cast(), -1);
            }
            assert_eq!(find_last_value(headers, "type"), Some("new".as_bytes()));
            assert_eq!(find_last_value(headers, "kind"), None);
            c::rd_kafka_headers_destroy(headers);
        }
    }
}
