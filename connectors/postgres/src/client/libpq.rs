//! The defaults that libpq reads from outside the URL: environment variables, the password file and the Unix socket.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tailrace_model::{Error, Result};

/// The socket directory of Debian and Red Hat packages, and that of builds from source.
const SOCKET_DIRECTORIES: [&str; 2] = ["/var/run/postgresql", "/tmp"];

pub fn get_env(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn get_system_user() -> Option<String> {
    nix::unistd::User::from_uid(nix::unistd::geteuid()).ok().flatten().map(|user| user.name)
}

/// The directory of the local server's socket, or else `localhost`.
pub fn find_default_host(port: u16) -> &'static str {
    let has_socket = |directory: &&str| Path::new(directory).join(format!(".s.PGSQL.{port}")).exists();
    SOCKET_DIRECTORIES.into_iter().find(has_socket).unwrap_or("localhost")
}

/// Lines of `host:port:database:user:password`.
#[derive(Default)]
pub struct PasswordFile(String);

impl PasswordFile {
    /// As in libpq, a file that is missing, or that other users may access, has no passwords.
    pub fn read() -> Result<Self> {
        let default = || Some(std::env::home_dir()?.join(".pgpass"));
        let path = get_env("PGPASSFILE").map(PathBuf::from).or_else(default);
        let Some(path) = path else { return Ok(Self::default()) };
        let Ok(metadata) = path.metadata() else { return Ok(Self::default()) };
        if metadata.permissions().mode() & 0o077 != 0 {
            tracing::warn!("{} is ignored, since other users may access it; run chmod 600 on it", path.display());
            return Ok(Self::default());
        }
        let text = std::fs::read_to_string(&path);
        text.map(Self).map_err(|error| Error::usage(format!("cannot read {}: {error}", path.display())))
    }

    pub fn find_password(&self, host: &str, port: u16, database: &str, user: &str) -> Option<String> {
        let host = if SOCKET_DIRECTORIES.contains(&host) { "localhost" } else { host };
        let expected = [host, &port.to_string(), database, user];
        self.0.lines().filter(|line| !line.starts_with('#')).map(split_fields).find_map(|fields| {
            let is_match = fields.iter().zip(expected).all(|(field, expected)| field == "*" || field == expected);
            fields.into_iter().nth(expected.len()).filter(|_| is_match)
        })
    }
}

fn split_fields(line: &str) -> Vec<String> {
    let mut fields = vec![String::new()];
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        let field = fields.last_mut().expect("`fields` is never empty");
        match character {
            '\\' => field.push(characters.next().unwrap_or(character)),
            ':' => fields.push(String::new()),
            _ => field.push(character),
        }
    }
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn password_comes_from_first_matching_line() {
        let file = PasswordFile("# note\nother:*:*:*:no\nlocalhost:5432:*:etl:a\\:b\\\\c\n*:*:*:*:last\n".to_owned());
        assert_eq!(file.find_password("/tmp", 5432, "shop", "etl").as_deref(), Some("a:b\\c"));
        assert_eq!(file.find_password("localhost", 5433, "shop", "etl").as_deref(), Some("last"));
    }
}
