//! Reads and writes user-specified files.

use std::fs::Permissions;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tailrace_config::Connections;
use tailrace_model::{Error, Result, limits};

/// Applies the size limit for job files, which is far above the size of any other hand-written file.
pub fn read_text(path: &Path) -> Result<String> {
    read_text_with_limit(path, limits::MAX_JOB_BYTES)
}

pub fn read_text_with_limit(path: &Path, max_bytes: usize) -> Result<String> {
    let mut bytes = Vec::new();
    let result = std::fs::File::open(path).and_then(|file| file.take(max_bytes as u64 + 1).read_to_end(&mut bytes));
    let reason = match result {
        Err(error) => error.to_string(),
        Ok(size) if size > max_bytes => format!("it is larger than the limit of {} MiB; split it", max_bytes >> 20),
        Ok(_) => match String::from_utf8(bytes) {
            Ok(text) if !text.contains('\0') => return Ok(text),
            _ => "it is not UTF-8 text; save it with the UTF-8 encoding".to_owned(),
        },
    };
    Err(Error::usage(format!("cannot read {}: {reason}", path.display())))
}

/// Reads the file, and adds `path` as context to any error from `parse`.
pub fn parse_file<T>(path: &Path, parse: impl FnOnce(String) -> Result<T>) -> Result<T> {
    parse(read_text(path)?).map_err(|error| error.context(path.display()))
}

pub fn load_connections(path: Option<&Path>) -> Result<Connections> {
    let variables =
        std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let Some(path) = path else { return Connections::new(None, variables.collect()) };
    parse_file(path, |text| Connections::new(Some(&text), variables.collect()))
}

/// Writes a temporary file and renames it, so that a full disk cannot leave `path` partially written.
pub fn write_atomically(path: &Path, text: &str) -> Result<()> {
    let write = || {
        let path = if path.exists() { path.canonicalize()? } else { path.to_owned() };
        let directory = path.parent().unwrap_or(Path::new("."));
        std::fs::create_dir_all(directory)?;
        let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(directory)?;
        if let Ok(existing) = path.metadata() {
            file.as_file().set_permissions(existing.permissions())?;
        }
        file.write_all(text.as_bytes())?;
        file.persist(path).map(drop).map_err(std::io::Error::from)
    };
    write().map_err(|error| Error::permanent(format!("cannot write {}: {error}", path.display())))
}

pub fn remove_file(path: &Path) -> Result<()> {
    std::fs::remove_file(path).map_err(|error| Error::permanent(format!("cannot remove {}: {error}", path.display())))
}
