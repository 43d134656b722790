//! The contract between Tailrace and the systems that it reads and writes, and the one data path between them:
//! `sink.write(convert(source.read(split)))`.

pub mod checksums;
pub mod failpoint;
mod log;
mod log_changes;
pub mod messages;
pub mod meter;
pub mod rejects;
mod row_image;
mod sink;
mod source;
pub mod stream;

pub use checksums::*;
pub use log::*;
pub use log_changes::*;
pub use messages::*;
pub use meter::*;
pub use rejects::*;
pub use row_image::*;
pub use stream::*;

use async_trait::async_trait;
pub use sink::{Catalog, PublishInput, PublishRequest, PublishResult, RowStream, Sink, TableSink, Verifier};
pub use source::{BatchSender, PlanContext, RowBatch, RowBatchStream, Source, build_no_log_error, produce_batches};
use tailrace_config::Connection;
use tailrace_model::{Error, Result};

/// Opens connections to one kind of system. `id` identifies the session for [`Session::evict_sessions`].
#[async_trait]
pub trait Connector: Send + Sync {
    async fn connect_source(&self, connection: &Connection, _id: &str) -> Result<Box<dyn Source>> {
        let reason = "has no tables or files to read; for Kafka, name its `topic` in the job, or with --topic";
        Err(unsupported_error(connection, reason))
    }

    async fn connect_topic_source(&self, connection: &Connection) -> Result<Box<dyn TopicSource>> {
        Err(unsupported_error(connection, "has no topics; a job with a `topic` needs a kafka:// source"))
    }

    async fn connect_sink(&self, connection: &Connection, _id: &str) -> Result<Box<dyn Sink>> {
        Err(unsupported_error(connection, "cannot be a target"))
    }
}

fn unsupported_error(connection: &Connection, reason: &str) -> Error {
    Error::usage(format!("the connection {} {reason}", connection.name)).with_connection(&connection.name)
}

/// Reads a file that a connection's settings reference.
pub fn read_file(path: &str) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|error| Error::usage(format!("cannot read {path}: {error}")))
}

/// One connection, as a source or as a sink.
#[async_trait]
pub trait Session: Send {
    fn is_broken(&self) -> bool {
        false
    }

    /// Terminates the sessions whose ids start with any of `ids`, which releases their locks.
    async fn evict_sessions(&mut self, _ids: &[String]) -> Result<()> {
        Ok(())
    }

    /// Cancels any statement that the server is running for this connection, and closes it.
    async fn close(self: Box<Self>) {}
}
