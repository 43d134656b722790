//! Maps SQLSTATE codes to error kinds and hints.

use tailrace_model::{Code, Error, ErrorKind, format_error_chain, map_join, truncate_text};

/// Whether the server rejected a value or a row, as opposed to the statement.
pub fn is_data_error(error: &tokio_postgres::Error) -> bool {
    let Some(code) = error.code().map(|code| code.code()) else { return false };
    matches!(&code[..2], "22" | "23") || matches!(code, "54000" | "54001")
}

pub fn classify_sqlstate(code: &str) -> ErrorKind {
    match (code.get(..2).unwrap_or_default(), code) {
        (_, "55P03") => ErrorKind::Busy,
        // Greenplum reports a lost segment as a system or an internal error.
        ("08" | "40" | "53" | "57" | "58", _) | (_, "XX000" | "25P03" | "72000") => ErrorKind::Transient,
        _ => ErrorKind::Permanent,
    }
}

pub fn classify_error(error: tokio_postgres::Error) -> Error {
    let Some(db_error) = error.as_db_error() else {
        return Error::transient(format!("the connection broke: {}", format_error_chain(&error)));
    };
    let code = db_error.code().code();
    let kind = match code {
        // Tables with long names that are created concurrently can be assigned the same array type name.
        "23505" if db_error.schema() == Some("pg_catalog") => ErrorKind::Transient,
        _ => classify_sqlstate(code),
    };
    let hint = match code {
        "42501" if db_error.routine() == Some("check_enable_rls") => Some(
            "Use a role that sees every row or, if the source's visible rows are what you want, set `allow_row_security: true`",
        ),
        "42501" => Some("Grant the privilege; `tailrace plan` lists the grants that a job lacks"),
        "22021" => {
            Some("If the source database is SQL_ASCII, set `encoding` to that of its bytes, such as windows-1251")
        }
        "22008" if db_error.hint().is_some() => Some("Write dates as YYYY-MM-DD"),
        "42P01" | "42703" | "3F000" if db_error.hint().is_none() => Some("Check the name and its case"),
        _ => db_error.hint(),
    };
    let parts = [Some(db_error.message()), db_error.detail(), hint].into_iter().flatten();
    let message = map_join(parts, ". ", |part| truncate_text(part.trim_end_matches('.'), 400));
    Error::new(kind, message).with_code(match code {
        "22021" => Some(Code::InvalidEncoding),
        "42P01" | "3F000" => Some(Code::UnknownTable),
        _ => None,
    })
}

/// Removes the segment number, address and process id that Greenplum appends to a segment's error message.
pub fn strip_segment_suffix(message: &str) -> &str {
    message.split("  (seg").next().unwrap_or_default().trim_end_matches(';')
}
