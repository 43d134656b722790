//! Maps the server's error codes to error kinds and hints.

use mysql_async::Error as MysqlError;
use tailrace_model::{Code, Error, ErrorKind, format_error_chain};

const GRANT_HINT: &str = "Grant the privilege; `tailrace plan` lists the grants that a job lacks";

pub fn classify_error(error: MysqlError) -> Error {
    let MysqlError::Server(server_error) = &error else {
        return Error::transient(format!("the connection broke: {}", format_error_chain(&error)));
    };
    let (kind, hint) = match server_error.code {
        1205 => (ErrorKind::Busy, None),
        // Too many connections or threads, a shutdown, a deadlock, a kill, or a table that changed under a statement.
        1040 | 1053 | 1135 | 1203 | 1213 | 1226 | 1317 | 1412 | 1615 | 1927 | 4031 => (ErrorKind::Transient, None),
        1044 | 1142 | 1143 => (ErrorKind::Permanent, Some(GRANT_HINT)),
        1045 | 1698 => (ErrorKind::Permanent, Some("Check the user, the password and sslmode")),
        1049 | 1054 | 1146 => (ErrorKind::Permanent, Some("Check the name and its case")),
        _ if server_error.state.starts_with("08") => (ErrorKind::Transient, None),
        _ => (ErrorKind::Permanent, None),
    };
    let message = &server_error.message;
    let code = matches!(server_error.code, 1044 | 1142 | 1143).then_some(Code::PermissionDenied);
    Error::new(kind, hint.map_or_else(|| message.clone(), |hint| format!("{message}. {hint}"))).with_code(code)
}

pub fn is_missing_grant(error: &Error) -> bool {
    error.code == Some(Code::PermissionDenied)
}
