//! Fetches a topic's id and partition count. Only librdkafka's C interface exposes the id.

use std::ffi::{CStr, CString};
use std::time::{Duration, Instant};

use rdkafka::bindings as c;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use tailrace_model::{Error, Result};

use crate::client::{KafkaClient, NativeConsumer};

/// The first attempt has a short timeout, so that a refused connection or login is reported immediately.
const INITIAL_REQUEST_TIMEOUT: Duration = Duration::from_millis(300);
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(15);

pub async fn describe_topic(client: &KafkaClient, topic: &str) -> Result<(String, usize)> {
    let started_at = Instant::now();
    let mut timeout = INITIAL_REQUEST_TIMEOUT;
    client.clear_errors();
    loop {
        let name = CString::new(topic).map_err(|_| Error::usage("the topic's name has a zero byte"))?;
        match client.run_blocking(move |native| request_description(native, &name, timeout)).await {
            Ok(description) => return Ok(description),
            Err(Code::UnknownTopicOrPartition | Code::UnknownTopic) => {
                return Err(Error::permanent(format!("the topic {topic} does not exist; check its name")));
            }
            Err(Code::OperationTimedOut | Code::BrokerTransportFailure) => {
                if client.poll_fatal_errors() || started_at.elapsed() > DESCRIBE_TIMEOUT {
                    return Err(client.take_connection_error());
                }
                timeout = (timeout * 2).min(DESCRIBE_TIMEOUT / 3);
            }
            Err(code) => return Err(client.convert_error(&KafkaError::MetadataFetch(code))),
        }
    }
}

#[allow(unsafe_code, reason = "the rdkafka crate does not wrap DescribeTopics")]
fn request_description(native: &NativeConsumer, topic: &CStr, timeout: Duration) -> Result<(String, usize), Code> {
    let handle = native.client().native_ptr();
    // SAFETY: `handle` lives as long as `native`. The request copies its topics and options, every object made here
    // is destroyed once, and nothing that points into the event is used after it is destroyed.
    unsafe {
        let queue = c::rd_kafka_queue_new(handle);
        let mut names = [topic.as_ptr()];
        let topics = c::rd_kafka_TopicCollection_of_topic_names(names.as_mut_ptr(), names.len());
        let options = c::rd_kafka_AdminOptions_new(handle, c::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
        let timeout_ms = timeout.as_millis() as i32;
        let mut error_text = [0; 128];
        c::rd_kafka_AdminOptions_set_request_timeout(options, timeout_ms, error_text.as_mut_ptr(), error_text.len());
        c::rd_kafka_DescribeTopics(handle, topics, options, queue);
        let event = c::rd_kafka_queue_poll(queue, timeout_ms + 1000);
        let read_response = || {
            let mut topic_count = 0;
            let mut partition_count = 0;

            let code = if event.is_null() { Code::OperationTimedOut } else { c::rd_kafka_event_error(event).into() };
            if code != Code::NoError {
                return Err(code);
            }
            let result = c::rd_kafka_event_DescribeTopics_result(event);
            let descriptions = c::rd_kafka_DescribeTopics_result_topics(result, &mut topic_count);
            let description = if topic_count == 0 { return Err(Code::UnknownTopic) } else { *descriptions };
            let error = c::rd_kafka_TopicDescription_error(description);
            if !error.is_null() {
                return Err(c::rd_kafka_error_code(error).into());
            }
            c::rd_kafka_TopicDescription_partitions(description, &mut partition_count);
            let id = c::rd_kafka_TopicDescription_topic_id(description);
            match (c::rd_kafka_Uuid_most_significant_bits(id), c::rd_kafka_Uuid_least_significant_bits(id)) {
                // Older brokers have no ids.
                (0, 0) => Ok((topic.to_string_lossy().into_owned(), partition_count)),
                (high, low) => Ok((format!("{high:016x}{low:016x}"), partition_count)),
            }
        };
        let description = read_response();
        c::rd_kafka_event_destroy(event);
        c::rd_kafka_AdminOptions_destroy(options);
        c::rd_kafka_TopicCollection_destroy(topics);
        c::rd_kafka_queue_destroy(queue);
        description
    }
}
