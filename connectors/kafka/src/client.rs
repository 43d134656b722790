//! One librdkafka client. Its calls block, so they run outside the executor's thread. Its errors arrive as events.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use tailrace_model::{Error, ErrorKind, Result};

use crate::config::{KafkaConfig, to_connection_error};

pub type NativeConsumer = BaseConsumer<ErrorContext>;

/// Stores the client's most informative error, since a call that fails because of it reports only a timeout.
#[derive(Default)]
pub struct ErrorContext(Mutex<Option<(Code, String)>>);

impl ErrorContext {
    fn lock_last_error(&self) -> MutexGuard<'_, Option<(Code, String)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ClientContext for ErrorContext {
    fn log(&self, _: RDKafkaLogLevel, _: &str, message: &str) {
        tracing::debug!("{message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let code = error.rdkafka_error_code().unwrap_or(Code::Unknown);
        let mut last_error = self.lock_last_error();
        if code != Code::AllBrokersDown && !matches!(*last_error, Some((Code::Authentication | Code::SSL, _))) {
            // Timings are removed, so that all affected tables report the same message.
            *last_error = Some((code, reason.split(" (after ").next().unwrap_or_default().to_owned()));
        }
    }
}

impl ConsumerContext for ErrorContext {}

pub struct KafkaClient {
    connection_name: String,
    /// `None` only during drop.
    native: Option<Arc<NativeConsumer>>,
}

impl KafkaClient {
    pub fn new(config: &KafkaConfig, group: Option<&str>) -> Result<Self> {
        let mut settings = config.settings.clone();
        // Logs share the queue with errors, and polling stops at each.
        settings.set_log_level(RDKafkaLogLevel::Emerg).set("log_level", "0");
        group.map(|group| settings.set("group.id", group));
        let native = settings.create_with_context(ErrorContext::default()).map_err(|error| {
            // The other error variants include a setting's value, which may be the password.
            let cause = if let KafkaError::ClientCreation(cause) = &error { cause } else { "invalid client settings" };
            to_connection_error(&config.connection_name, Error::usage(cause))
        })?;
        Ok(Self { connection_name: config.connection_name.clone(), native: Some(Arc::new(native)) })
    }

    pub fn native(&self) -> &Arc<NativeConsumer> {
        self.native.as_ref().expect("the native client exists until drop")
    }

    pub async fn run_blocking<T: Send + 'static>(&self, call: impl FnOnce(&NativeConsumer) -> T + Send + 'static) -> T {
        let native = self.native().clone();
        let (sender, receiver) = tokio::sync::oneshot::channel();
        // Uses a plain thread, since the runtime would wait for a blocking task when the executor closes.
        std::thread::spawn(move || drop(sender.send(call(&native))));
        receiver.await.expect("the call does not panic")
    }

    pub async fn send_request<T: Send + 'static>(
        &self,
        request: impl FnOnce(&NativeConsumer) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        self.run_blocking(request).await.map_err(|error| self.convert_error(&error))
    }

    /// Drains the events of a client that consumes no messages. Returns whether they show that no broker is usable.
    pub fn poll_fatal_errors(&self) -> bool {
        let errors = std::iter::from_fn(|| self.native().poll(Duration::ZERO)).filter_map(|event| event.err());
        let fatal_codes = [Code::AllBrokersDown, Code::Authentication, Code::SSL];
        errors.filter_map(|error| error.rdkafka_error_code()).filter(|code| fatal_codes.contains(code)).count() > 0
    }

    pub fn clear_errors(&self) {
        self.poll_fatal_errors();
        self.native().context().lock_last_error().take();
    }

    /// Returns an error that explains why no broker is usable.
    pub fn take_connection_error(&self) -> Error {
        let error = match self.native().context().lock_last_error().take() {
            Some((Code::Authentication, text)) => Error::permanent(text + "; check the user, the password and `sasl`"),
            Some((Code::SSL, text)) => Error::permanent(text + "; check `sslmode` and `sslrootcert`"),
            last_error => {
                let reason = last_error.map_or_else(|| "no answer".to_owned(), |(_, reason)| reason);
                let hint = "check the brokers' addresses, and whether they need `sslmode` or a login";
                Error::new(ErrorKind::Unreachable, format!("cannot reach Kafka ({reason}); {hint}"))
            }
        };
        to_connection_error(&self.connection_name, error)
    }

    pub fn convert_error(&self, error: &KafkaError) -> Error {
        Error::permanent(match error.rdkafka_error_code() {
            Some(Code::TopicAuthorizationFailed) => "the user may not read the topic; grant it Read and Describe",
            Some(Code::GroupAuthorizationFailed) => {
                "the user may not use the consumer group; grant it Read and Describe"
            }
            Some(Code::BadMessage | Code::BadCompression) => {
                "a broker sent damaged messages; restore its log from a replica, or move past them with `tailrace state set`"
            }
            Some(Code::UnknownMemberId) => "the consumer group has active members",
            Some(Code::AllBrokersDown | Code::BrokerTransportFailure) => return self.take_connection_error(),
            _ => return Error::transient(format!("Kafka: {error}")),
        })
    }
}

impl Drop for KafkaClient {
    /// Closing is slow and nothing depends on it, so it runs in a background thread.
    fn drop(&mut self) {
        let native = self.native.take();
        std::thread::spawn(move || drop(native));
    }
}
