//! One JVM process, and the frame protocol on its standard input and output. `bridge/Wire.java` is the other side.

use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use arrow_array::{ArrayRef, RecordBatch, StringArray, StringViewArray};
use arrow_buffer::{BooleanBuffer, Buffer, OffsetBuffer};
use arrow_schema::SchemaRef;
use tailrace_codec::text;
use tailrace_config::Connection;
use tailrace_model::{Column, DataType, Error, Result, limits, truncate_text};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::{Child, ChildStderr, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::java;

/// Covers JVM startup and driver login. Some drivers would retry indefinitely.
const CONNECT_TIMEOUT: Duration = Duration::from_mins(2);
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

pub struct JdbcBridge {
    jvm: Child,
    replies: BufReader<UnixStream>,
    /// Returns the JVM's first error line from standard error, after the JVM exits.
    stderr_task: Option<JoinHandle<String>>,
    display_url: String,
    /// False from a request until the end of its reply, and so also after a request that failed or was cancelled.
    pub is_ready: bool,
}

/// Replies use a socket, whose buffer holds most of a batch. A pipe would block the JVM several times per batch.
fn spawn_jvm(command: &mut Command) -> io::Result<(Child, UnixStream)> {
    let (replies, output) = std::os::unix::net::UnixStream::pair()?;
    replies.set_nonblocking(true)?;
    command.stdin(Stdio::piped()).stdout(OwnedFd::from(output)).stderr(Stdio::piped());
    Ok((command.spawn()?, UnixStream::from_std(replies)?))
}

impl JdbcBridge {
    pub async fn start(connection: &Connection) -> Result<Self> {
        let mut command = java::build_bridge_command(&connection.settings).await?;
        let (mut jvm, replies) = spawn_jvm(&mut command).map_err(|error| java::build_spawn_error(&command, error))?;
        let stderr_task = jvm.stderr.take().map(|stderr| tokio::spawn(read_jvm_error(stderr)));
        let display_url = connection.address.to_string();
        Ok(Self { jvm, replies: BufReader::new(replies), stderr_task, display_url, is_ready: true })
    }

    pub async fn connect<const N: usize>(&mut self, request: &[Option<&str>]) -> Result<[Option<String>; N]> {
        let connected = timeout(CONNECT_TIMEOUT, self.call(request)).await;
        let connected = connected.map_err(|_| Error::unreachable(&self.display_url, "it did not answer in time"))?;
        // A JVM startup failure is permanent: a retry would fail in the same way.
        let failed_to_start = self.stderr_task.is_none()
            && self.jvm.try_wait().is_ok_and(|status| status.is_some_and(|exit_status| exit_status.code() == Some(1)));
        let rows = connected.map_err(|error| if failed_to_start { Error::permanent(error.message) } else { error });
        rows?.pop().ok_or_else(|| Error::permanent("the JDBC bridge returned no server metadata"))
    }

    pub async fn send_request(&mut self, request: &[Option<&str>]) -> Result<()> {
        if !std::mem::replace(&mut self.is_ready, false) {
            return Err(Error::transient("the JDBC connection broke"));
        }
        let mut bytes = (request.len() as i32).to_le_bytes().to_vec();
        for text in request {
            bytes.extend(text.map_or(-1, |text| text.len() as i32).to_le_bytes());
            bytes.extend(text.unwrap_or_default().as_bytes());
        }
        // A write error is ignored: if the JVM has exited, reading the reply reports the cause.
        let _ = self.jvm.stdin.as_mut().expect("stdin is open until the bridge stops").write_all(&bytes).await;
        Ok(())
    }

    pub async fn call<const N: usize>(&mut self, request: &[Option<&str>]) -> Result<Vec<[Option<String>; N]>> {
        let schema = text::build_schema(&vec![Column::new("", DataType::from_name("text")); N]);
        let mut rows = Vec::new();
        self.send_request(request).await?;
        while let Some(batch) = self.next_batch(&schema).await? {
            rows.extend(text::collect_rows(&batch).into_iter().filter_map(|row| <[_; N]>::try_from(row).ok()));
        }
        Ok(rows)
    }

    /// `None` at the end of a reply.
    pub async fn next_batch(&mut self, schema: &SchemaRef) -> Result<Option<RecordBatch>> {
        let columns = match self.read_frame().await {
            Ok(frame) => frame?,
            Err(error) => return Err(self.diagnose_exit(error).await),
        };
        self.is_ready |= columns.is_none();
        columns.map(|columns| RecordBatch::try_new(schema.clone(), columns)).transpose().map_err(|error| {
            Error::permanent(format!("the JDBC bridge sent other columns than were asked for: {error}"))
        })
    }

    fn classify_error(&self, kind: &str, message: &str) -> Error {
        let message = truncate_text(&message.replace('\n', " "), 1000);
        let url = &self.display_url;
        match kind {
            "no_driver" => Error::usage(format!("no JDBC driver takes {url}; name its jar in the connection's `jars`")),
            "no_class" => Error::usage(format!(
                "the class {message} is not in the connection's `jars`; check `driver` and `jars`"
            )),
            "unreachable" => Error::unreachable(url, message),
            "transient" => Error::transient(message),
            _ => Error::permanent(message),
        }
    }

    async fn diagnose_exit(&mut self, error: io::Error) -> Error {
        self.stop().await;
        let jvm_error = match self.stderr_task.take() {
            Some(task) => timeout(STOP_TIMEOUT, task).await.ok().and_then(Result::ok).unwrap_or_default(),
            None => String::new(),
        };
        let status = self.jvm.try_wait().ok().flatten();
        // This is the exit code of -XX:+ExitOnOutOfMemoryError.
        let is_out_of_memory = status.is_some_and(|status| status.code() == Some(3));
        let status = status.map_or_else(|| error.to_string(), |status| status.to_string());
        let hint = if is_out_of_memory { "; raise -Xmx in the connection's `java_options`" } else { "" };
        let separator = if jvm_error.is_empty() { "" } else { ": " };
        Error::transient(format!("the JVM ended ({status}){separator}{jvm_error}{hint}"))
    }

    /// The bridge halts when its input closes.
    pub async fn stop(&mut self) {
        self.is_ready = false;
        if timeout(STOP_TIMEOUT, self.jvm.wait()).await.is_err() {
            let _ = self.jvm.kill().await;
        }
    }

    /// Returns a batch's columns, `None` at the end of a reply, or, as the inner error, a failure that the bridge sent.
    async fn read_frame(&mut self) -> io::Result<Result<Option<Vec<ArrayRef>>>> {
        match self.replies.read_u8().await? {
            b'B' => {
                let row_count = self.read_length().await?;
                let mut columns = Vec::new();
                for _ in 0..self.read_length().await? {
                    columns.push(self.read_column(row_count).await?);
                }
                Ok(Ok(Some(columns)))
            }
            b'Z' => Ok(Ok(None)),
            b'E' => {
                let (kind, message) = (self.read_string().await?, self.read_string().await?);
                Ok(Err(self.classify_error(&kind, &message)))
            }
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// Reads a string column as Arrow's validity, offset and value buffers.
    async fn read_column(&mut self, row_count: usize) -> io::Result<ArrayRef> {
        let validity = BooleanBuffer::new(self.read_bytes(row_count.div_ceil(8)).await?.into(), 0, row_count);
        let offsets = self.read_bytes(4 * (row_count + 1)).await?;
        let offsets: Vec<_> = offsets.as_chunks().0.iter().map(|offset| i32::from_le_bytes(*offset)).collect();
        if offsets[0] != 0 || !offsets.is_sorted() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let values = Buffer::from_vec(self.read_bytes(offsets[row_count] as usize).await?);
        let strings = StringArray::try_new(OffsetBuffer::new(offsets.into()), values, Some(validity.into()));
        Ok(Arc::new(StringViewArray::from(&strings.map_err(io::Error::other)?)))
    }

    async fn read_length(&mut self) -> io::Result<usize> {
        Ok(self.replies.read_i32_le().await?.max(0) as usize)
    }

    async fn read_bytes(&mut self, length: usize) -> io::Result<Vec<u8>> {
        if length > 2 * limits::MAX_ROW_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut bytes = vec![0; length];
        self.replies.read_exact(&mut bytes).await.map(|_| bytes)
    }

    async fn read_string(&mut self) -> io::Result<String> {
        let length = self.read_length().await?;
        String::from_utf8(self.read_bytes(length).await?).map_err(io::Error::other)
    }
}

/// Returns the JVM's own first error line. Driver output is discarded, because it can contain URLs and passwords.
async fn read_jvm_error(stderr: ChildStderr) -> String {
    let prefixes = ["Terminating due to", "Error occurred during", "Error: ", "Unrecognized", "Invalid", "# "];
    let mut lines = BufReader::new(stderr).split(b'\n');
    let mut first_error = None;
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line);
        if first_error.is_none() && prefixes.iter().any(|prefix| line.starts_with(prefix)) {
            first_error = Some(truncate_text(&line, 300));
        }
    }
    first_error.unwrap_or_default()
}
