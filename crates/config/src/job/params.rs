//! `{{ name }}` parameters: quoted values in SQL, plain text elsewhere.

use std::collections::BTreeMap;

use tailrace_model::{Error, Result, SqlRegion, format_suggestion, sql_text};

use super::Job;

#[derive(Clone, Debug, Default)]
pub struct Params(BTreeMap<String, String>);

impl Params {
    /// Returns the parameters of `job`, with `overrides` replacing their defaults.
    pub fn bind(job: &Job, overrides: &BTreeMap<String, String>) -> Result<Self> {
        if let Some(name) = overrides.keys().find(|name| !job.params.contains_key(*name)) {
            let hint = format_suggestion(name, job.params.keys().map(String::as_str));
            return Err(Error::usage(format!("--param {name} is not among the job's `params`{hint}")));
        }
        let values = job.params.iter().map(|(name, default)| {
            let value = overrides.get(name).or(default.as_ref().map(|default| &default.0));
            let value = value.ok_or_else(|| Error::usage(format!("the job needs --param {name}=VALUE")))?;
            Ok((name.clone(), value.clone()))
        });
        values.collect::<Result<_>>().map(Self)
    }

    pub fn substitute_in_text(&self, text: &str) -> Result<String> {
        self.substitute(text, |value| Ok(value.to_owned()))
    }

    /// Escapes each value for its lexical context in `sql`, so that it cannot be parsed as SQL code.
    pub fn substitute_in_sql(&self, sql: &str) -> Result<String> {
        let dollar_quote_error = || Error::usage("a parameter cannot be quoted safely between $$ quotes");
        let escape_backslash = |value: &str| value.replace('\\', "\\\\");
        let substitute_in_region = |(region, text): (SqlRegion, &str)| match region {
            SqlRegion::Comment => Ok(text.to_owned()),
            // The space keeps a preceding `E` or `U&` from changing how the literal is read.
            SqlRegion::Code => self.substitute(text, |value| Ok(format!(" {}", sql_text::quote_literal(value)))),
            SqlRegion::Literal => self.substitute(text, |value| Ok(value.replace('\'', "''"))),
            SqlRegion::EscapeLiteral => self.substitute(text, |value| Ok(escape_backslash(value).replace('\'', "''"))),
            SqlRegion::Identifier => self.substitute(text, |value| Ok(value.replace(&text[..1], &text[..1].repeat(2)))),
            SqlRegion::DollarLiteral => self.substitute(text, |_| Err(dollar_quote_error())),
        };
        sql_text::split_regions(sql)?.into_iter().map(substitute_in_region).collect()
    }

    fn substitute(&self, text: &str, format_value: impl Fn(&str) -> Result<String>) -> Result<String> {
        let mut output = String::new();
        let mut rest = text;
        while let Some(start) = rest.find("{{") {
            // Braces that do not enclose a name, such as the array '{{1,2},{3,4}}', are left unchanged.
            let placeholder = rest[start + 2..].trim_start_matches(' ');
            let after = placeholder.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_');
            let name = &placeholder[..placeholder.len() - after.len()];
            let after = after.trim_start_matches(' ').strip_prefix("}}");
            let Some(after) = after.filter(|_| name.starts_with(|c: char| c.is_alphabetic() || c == '_')) else {
                output.push_str(&rest[..=start]);
                rest = &rest[start + 1..];
                continue;
            };
            let value = self.0.get(name).ok_or_else(|| {
                let hint = format_suggestion(name, self.0.keys().map(String::as_str));
                Error::usage(format!("unknown parameter \"{name}\": declare it under `params`{hint}"))
            })?;
            output.push_str(&rest[..start]);
            output.push_str(&format_value(value)?);
            rest = after;
        }
        Ok(output + rest)
    }
}
