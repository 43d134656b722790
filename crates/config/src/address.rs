//! Connection URLs. Neither the display form nor a parse error includes the password.

use std::fmt;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tailrace_model::{Error, Result, map_join};

#[derive(Clone, Default, PartialEq)]
pub struct Address {
    pub scheme: String,
    pub user: Option<String>,
    pub password: Option<String>,
    pub hosts: Vec<(String, Option<u16>)>,
    pub path: String,
    pub parameters: Vec<(String, String)>,
    /// The unparsed URL for a JDBC driver, whose syntax is driver-specific.
    pub jdbc_url: Option<String>,
}

/// The scheme of a URL that is passed to a JDBC driver.
pub const JDBC_SCHEME: &str = "jdbc";
const NATIVE_JDBC_PREFIXES: [&str; 3] = ["jdbc:postgresql:", "jdbc:mysql:", "jdbc:mariadb:"];
const OBJECT_STORE_SCHEMES: [&str; 4] = ["s3", "s3a", "gs", "az"];
/// After the first of these properties, an `@` in a JDBC URL is part of a property value.
const LOGIN_PROPERTIES: [&str; 6] = ["user=", "username=", "uid=", "principal=", "password=", "pwd="];

/// Whether `url` is a JDBC URL that no native driver supports.
pub(crate) fn needs_jdbc_driver(url: &str) -> bool {
    url.trim().starts_with("jdbc:") && !NATIVE_JDBC_PREFIXES.iter().any(|native| url.trim().starts_with(native))
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
}

impl Address {
    pub(crate) fn for_jdbc_driver(url: &str) -> Self {
        Self { scheme: JDBC_SCHEME.to_owned(), jdbc_url: Some(url.trim().to_owned()), ..Self::default() }
    }

    pub fn parse(url: &str) -> Result<Self> {
        if needs_jdbc_driver(url) {
            return Ok(Self::for_jdbc_driver(url));
        }
        let is_scheme = |scheme: &str| scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+:".contains(c));
        let scheme_error = || Error::usage("the URL has no scheme; write postgres://user:password@host:5432/database");
        let (scheme, rest) =
            url.trim().split_once("://").filter(|parts| is_scheme(parts.0)).ok_or_else(scheme_error)?;
        let scheme = scheme.to_lowercase();
        let (login, rest) = find_login_end(&scheme, rest).map_or(("", rest), |end| (&rest[..end], &rest[end + 1..]));
        let (user, password) = login.split_once(':').map_or((login, None), |(user, password)| (user, Some(password)));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        let parameters = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| {
            let (key, value) = pair.split_once('=').ok_or_else(|| malformed_url_error("a parameter has no value"))?;
            Ok((percent_decode(key)?, percent_decode(value)?))
        });
        Ok(Self {
            scheme,
            user: (!user.is_empty()).then(|| percent_decode(user)).transpose()?,
            password: password.map(percent_decode).transpose()?,
            hosts: hosts.split(',').filter(|host| !host.is_empty()).map(parse_host_and_port).collect::<Result<_>>()?,
            path: percent_decode(path)?,
            parameters: parameters.collect::<Result<_>>()?,
            jdbc_url: None,
        })
    }

    /// Removes the parameter `key` and returns its last value, so that the rest can be rejected as unknown.
    pub fn take_parameter(&mut self, key: &str) -> Option<String> {
        self.parameters.extract_if(.., |(name, _)| name == key).last().map(|(_, value)| value)
    }

    /// Fails if a parameter has not been removed by [`Self::take_parameter`].
    pub fn check_no_unknown_parameters(&self) -> Result<()> {
        let Some((key, _)) = self.parameters.first() else { return Ok(()) };
        Err(Error::usage(format!("the URL has the unknown parameter \"{key}\"; limits go in the --connections file")))
    }
}

/// Returns the index of the last `@` in `rest` that could end the login, since a password may have an unescaped `@`.
fn find_login_end(scheme: &str, rest: &str) -> Option<usize> {
    let query_start = rest.match_indices('?').map(|(index, _)| index).find(|index| {
        let starts_parameter = rest[index + 1..].split_once('=').is_some_and(|(key, _)| !key.contains(['@', '?']));
        starts_parameter && (rest[..*index].contains(['/', '@']) || !rest[*index..].contains('@'))
    });
    let rest = &rest[..query_start.unwrap_or(rest.len())];
    let find_next_slash = |start: usize| start + find_first_pattern(&rest[start..], &["/"]);
    let is_object_store = OBJECT_STORE_SCHEMES.contains(&scheme);
    let end = match scheme {
        "file" => 0,
        // An object store's secret key is Base64, which may contain `/` but not `@`.
        _ if is_object_store && rest[..find_next_slash(0)].contains(':') => find_next_slash(rest.find('@')?),
        _ if !is_object_store && rest[..rest.rfind('@')?].contains(':') => rest.len(),
        _ => find_next_slash(0),
    };
    rest[..end].rfind('@')
}

/// Returns the index of the first case-insensitive match of the lowercase `patterns`, or else `text.len()`.
fn find_first_pattern(text: &str, patterns: &[&str]) -> usize {
    let lowercase = text.to_ascii_lowercase();
    patterns.iter().filter_map(|pattern| lowercase.find(pattern)).min().unwrap_or(text.len())
}

fn parse_host_and_port(text: &str) -> Result<(String, Option<u16>)> {
    let host_and_port = text.rsplit_once(':').filter(|(_, port)| !port.ends_with(']'));
    let (host, port) = host_and_port.map_or((text, None), |(host, port)| (host, Some(port)));
    let port = port.map(str::parse).transpose().map_err(|_| malformed_url_error("its port is not a number"))?;
    Ok((percent_decode(host.trim_matches(['[', ']']))?, port))
}

fn malformed_url_error(reason: &str) -> Error {
    Error::usage(format!("the URL is malformed: {reason}; percent-encode special characters in a password"))
}

fn percent_decode(text: &str) -> Result<String> {
    let reason = "a %-escape in it is not UTF-8; write a literal % as %25";
    percent_decode_str(text).decode_utf8().map(String::from).map_err(|_| malformed_url_error(reason))
}

/// Replaces each `${VAR}` in `url`. `percent_encodes` percent-encodes login and parameter values, such as passwords.
pub(crate) fn expand_variables(
    url: &str,
    percent_encodes: bool,
    lookup: impl Fn(&str) -> Option<String>,
) -> Result<String> {
    let mut expanded = String::new();
    let mut rest = url;
    while let Some((before, after)) = rest.split_once("${") {
        let (name, after) = after.split_once('}').ok_or_else(|| malformed_url_error("a ${ is never closed"))?;
        let value = lookup(name).ok_or_else(|| Error::usage(format!("the environment variable {name} is not set")))?;
        expanded.push_str(before);
        if percent_encodes && expanded.contains("://") && (after.contains('@') || expanded.ends_with('=')) {
            expanded.extend(utf8_percent_encode(&value, NON_ALPHANUMERIC));
        } else {
            expanded.push_str(&value);
        }
        rest = after;
    }
    Ok(expanded + rest)
}

/// Removes the login and the properties from `url`. Depending on the driver, either may contain credentials.
fn redact_jdbc_url(url: &str) -> String {
    let (driver, rest) = url.split_at(url.match_indices(':').nth(1).map_or(0, |(index, _)| index + 1));
    let find_end = |text: &str| find_first_pattern(text, &[";", "?", "(", ",", "password", "pwd"]);
    let is_oracle = driver == "jdbc:oracle:";
    let properties_start = if is_oracle { rest.find('@').unwrap_or(0) } else { find_end(rest) };
    let login = &rest[..properties_start + find_first_pattern(&rest[properties_start..], &LOGIN_PROPERTIES)];
    let redacted = match login.rfind('@') {
        // This `@` may end a password or be in a property, so only the first token (a user or a host) is safe to show.
        Some(index) if index > properties_start && !is_oracle => {
            let word = rest.trim_start_matches('/');
            &rest[..rest.len() - word.len() + find_first_pattern(word, &[":", "/", "@"])]
        }
        index => &rest[index.unwrap_or(0)..],
    };
    format!("{driver}{}", &redacted[..find_end(redacted)])
}

/// The URL without its password and parameters.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(url) = &self.jdbc_url {
            return f.write_str(&redact_jdbc_url(url));
        }
        let user = self.user.as_ref().map_or_else(String::new, |user| format!("{user}@"));
        let hosts = map_join(&self.hosts, ",", |(host, port)| {
            let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
            port.map_or_else(|| host.clone(), |port| format!("{host}:{port}"))
        });
        write!(f, "{}://{user}{hosts}/{}", self.scheme, self.path)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unescaped_passwords_are_parsed_and_redacted() {
        for password in ["plain", "p@ss", "a/b", "a?b", "a?b=c", "a:b#c"] {
            let address = Address::parse(&format!("postgres://me:{password}@db:6432/x?application_name=a@b")).unwrap();
            assert_eq!(address.password.as_deref(), Some(password));
            assert_eq!(address.to_string(), "postgres://me@db:6432/x");
        }
    }

    #[test]
    fn at_sign_in_path_is_not_parsed_as_login() {
        let urls = [
            ("s3://b/a@x", None, None, "a@x"),
            ("s3://b/12:00@x?region=r", None, None, "12:00@x"),
            ("s3://key:se/cret@b/a@x", Some("key"), Some("se/cret"), "a@x"),
            ("FILE://b/a@x", None, None, "a@x"),
            ("postgres://b/a@x", None, None, "a@x"),
            ("postgres://me@b/a@x", Some("me"), None, "a@x"),
            ("postgres://me:p@s/s@b/a%40x", Some("me"), Some("p@s/s"), "a@x"),
        ];
        for (url, user, password, path) in urls {
            let address = Address::parse(url).unwrap();
            assert_eq!((address.user.as_deref(), address.password.as_deref()), (user, password), "{url}");
            assert_eq!((address.hosts[0].0.as_str(), address.path.as_str()), ("b", path), "{url}");
        }
        assert_eq!(Address::parse("file:///a@b").unwrap().path, "a@b");
    }

    #[test]
    fn jdbc_url_display_redacts_login() {
        let urls = [
            ("jdbc:oracle:thin:me/se;cr@t@//db:1521/erp", "jdbc:oracle:@//db:1521/erp"),
            ("jdbc:sqlserver://db:1433;user=me;password=se@cret", "jdbc:sqlserver://db:1433"),
            ("jdbc:db2://db/erp:PASSWORD=secret;", "jdbc:db2://db/erp:"),
            ("jdbc:oracle:thin:@//db/erp?password=se@cret", "jdbc:oracle:@//db/erp"),
            ("jdbc:hive2://db:10000/erp;principal=hive/db@REALM", "jdbc:hive2://db:10000/erp"),
            ("jdbc:any://me:secret@db/erp;a=b", "jdbc:any:@db/erp"),
            ("jdbc:any://me:se;cret@db/erp", "jdbc:any://me"),
            ("jdbc:any://me:s@e,cret@db/erp", "jdbc:any://me"),
            ("jdbc:any://me:se(cret@db/erp?user=a@b", "jdbc:any://me"),
            ("jdbc:any://me:mypassword@db/erp", "jdbc:any://me"),
            ("jdbc:any://db/erp?token=se@cret", "jdbc:any://db"),
        ];
        urls.iter().for_each(|(url, expected)| assert_eq!(Address::parse(url).unwrap().to_string(), *expected));
    }

    #[test]
    fn password_variables_are_percent_encoded() {
        let get_variable = |name: &str| Some(if name == "P" { "a@%41/?" } else { "db:5" }.to_owned());
        let address =
            Address::parse(&expand_variables("postgres://me:${P}@${H}/x", true, get_variable).unwrap()).unwrap();
        assert_eq!((address.password.unwrap(), address.hosts), ("a@%41/?".into(), vec![("db".into(), Some(5))]));
    }
}
