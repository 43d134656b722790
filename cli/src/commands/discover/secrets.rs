//! Replaces the secrets in a URL with environment variable references, so that the job file can be committed.

use tailrace_config::Address;
use tailrace_model::{Result, is_url, map_join};

const SECRET_WORDS: [&str; 5] = ["secret", "token", "password", "pwd", "_key"];

pub fn redact_secrets(connection: &str) -> Result<String> {
    if !is_url(connection) || Address::parse(connection).is_err_and(|_| connection.contains("${")) {
        return Ok(connection.to_owned());
    }
    let mut address = Address::parse(connection)?;
    if let Some(url) = address.jdbc_url {
        // Only the driver knows which parts of it are secret.
        return Ok(if url.contains('@') || contains_secret_word(&url) { "${JDBC_URL}".to_owned() } else { url });
    }
    let variable = match address.scheme.trim_start_matches("jdbc:") {
        tailrace_kafka::SCHEME => "KAFKA_PASSWORD",
        tailrace_clickhouse::SCHEME => "CLICKHOUSE_PASSWORD",
        scheme if tailrace_mysql::SCHEMES.contains(&scheme) => "MYSQL_PWD",
        scheme if tailrace_files::SCHEMES.contains(&scheme) => "STORAGE_SECRET",
        _ => "PGPASSWORD",
    };
    if let Some(password) = address.password.take() {
        address.user =
            Some(format!("{}:{}", address.user.unwrap_or_default(), replace_with_variable(&password, variable)));
    }
    address.path = address.path.replace('%', "%25").replace('@', "%40").replace('?', "%3F");
    let parameters = map_join(&address.parameters, "&", |(name, value)| {
        let value = match name.as_str() {
            "password" => replace_with_variable(value, variable),
            _ if contains_secret_word(name) => replace_with_variable(value, &name.to_uppercase()),
            _ => value.replace('%', "%25").replace('&', "%26"),
        };
        format!("{name}={value}")
    });
    Ok(if parameters.is_empty() { address.to_string() } else { format!("{address}?{parameters}") })
}

fn contains_secret_word(text: &str) -> bool {
    let text = text.to_lowercase();
    SECRET_WORDS.iter().any(|word| text.contains(word))
}

fn replace_with_variable(secret: &str, variable: &str) -> String {
    if secret.starts_with("${") { secret.to_owned() } else { format!("${{{variable}}}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_secrets_are_replaced_with_variables() {
        let urls = [
            ("postgres://me:pw@db/x", "postgres://me:${PGPASSWORD}@db/x"),
            ("postgres://me:pw@db/a%40b", "postgres://me:${PGPASSWORD}@db/a%40b"),
            ("postgres://me:${P}@db/x?options=a%26b", "postgres://me:${P}@db/x?options=a%26b"),
            ("jdbc:postgresql://db/x?user=me&password=pw", "jdbc:postgresql://db/x?user=me&password=${PGPASSWORD}"),
            ("kafka://me:pw@bus?sasl=plain", "kafka://me:${KAFKA_PASSWORD}@bus/?sasl=plain"),
            ("az://box/in?sas_token=abc", "az://box/in?sas_token=${SAS_TOKEN}"),
            ("jdbc:trino://db/x?accessToken=abc", "${JDBC_URL}"),
            ("jdbc:phoenix:zk:2181", "jdbc:phoenix:zk:2181"),
        ];
        for (url, expected) in urls {
            assert_eq!(redact_secrets(url).unwrap(), expected);
        }
    }
}
