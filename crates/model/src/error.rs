//! The shared error type, whose kind determines the retry policy.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Column, is_url};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// An invalid job file or invocation.
    Usage,
    /// A retry would fail the same way.
    Permanent,
    /// A retryable failure, such as a broken connection, a restart or a deadlock.
    Transient,
    /// No connection could be made.
    Unreachable,
    /// The response to a `COMMIT` was lost.
    InDoubt,
    /// Another session holds a required lock.
    Busy,
    /// Another load published first, so the plan is out of date.
    Conflict,
    /// The reader could not share the table's snapshot.
    SnapshotUnavailable,
    /// The target rejected a value without identifying its row.
    ValueRejected,
    /// A value needs a wider column than the target has.
    ColumnTooNarrow,
    /// The incremental read missed rows that have changed.
    IncompleteRead,
}

/// A cause that some caller handles specially. Callers never inspect [`Error::message`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Code {
    InvalidEncoding,
    PermissionDenied,
    RunIdTaken,
    TableTooLargeToDrop,
    /// YAML has a scalar where a mapping or a sequence is expected.
    UnexpectedStructure,
    UnknownDatabase,
    UnknownTable,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Error {
    pub kind: ErrorKind,
    pub code: Option<Code>,
    /// The cause and, if one is known, the fix.
    pub message: String,
    /// The connection's name, if the error affects every table that uses the connection.
    pub connection: Option<String>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, code: None, message: message.into(), connection: None }
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    pub fn permanent(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Permanent, message)
    }

    pub fn transient(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Transient, message)
    }

    pub fn unreachable(server: impl fmt::Display, cause: impl fmt::Display) -> Self {
        let hint = "check the host and port, and that the server is running";
        Self::new(ErrorKind::Unreachable, format!("cannot reach {server}: {cause}; {hint}"))
    }

    pub fn context(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    /// Prefixes a permanent error with the job key `key` as its likely cause, if `value` is set.
    pub fn with_key_context<T>(self, key: &str, value: &Option<T>) -> Self {
        if value.is_some() && self.kind == ErrorKind::Permanent { self.context(format!("`{key}`")) } else { self }
    }

    pub fn with_connection(self, name: &str) -> Self {
        Self { connection: Some(name.to_owned()), ..self }
    }

    /// Attributes the error to the connection `name`, and adds that name to the message.
    pub fn with_connection_context(self, name: &str) -> Self {
        let is_named = self.kind == ErrorKind::Unreachable && is_url(name);
        if is_named { self } else { self.context(format!("connection {name}")) }.with_connection(name)
    }

    pub fn with_code(self, code: impl Into<Option<Code>>) -> Self {
        Self { code: code.into(), ..self }
    }

    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::permanent(format!("a record is damaged, or was written by a newer Tailrace: {error}"))
    }
}

/// The first error of type `T` among `error` and its causes.
pub fn find_cause<'a, T: std::error::Error + 'static>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a T> {
    std::iter::successors(Some(error), |error| error.source()).find_map(|cause| cause.downcast_ref())
}

/// Formats `error` and all its causes on one line.
pub fn format_error_chain(error: &dyn std::error::Error) -> String {
    let mut causes: Vec<String> = std::iter::successors(Some(error), |e| e.source()).map(|e| e.to_string()).collect();
    causes.dedup_by(|cause, outer| outer.contains(cause.as_str()));
    causes.join(": ")
}

/// Returns `; did you mean "x"?` for the candidate most similar to `word`, or an empty string if none is similar.
pub fn format_suggestion<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    find_closest_match(word, candidates).map_or_else(String::new, |closest| format!("; did you mean \"{closest}\"?"))
}

pub fn missing_column_error<'a>(key: &str, name: &str, columns: impl IntoIterator<Item = &'a Column>) -> Error {
    let hint = format_suggestion(name, columns.into_iter().map(|column| column.name.as_str()));
    Error::permanent(format!("`{key}` names the column \"{name}\", which the source does not have{hint}"))
}

pub fn find_closest_match<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let compute_similarity = |candidate: &str| strsim::jaro_winkler(&word, &candidate.to_lowercase());
    let scored = candidates.into_iter().map(|candidate| (compute_similarity(candidate), candidate));
    scored.filter(|(similarity, _)| *similarity > 0.7).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, closest)| closest)
}

/// Truncates `text` to `max_characters`, and appends an ellipsis if it was longer.
pub fn truncate_text(text: &str, max_characters: usize) -> String {
    text.char_indices().nth(max_characters).map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}
