//! Parses the text of `where` into predicates.

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::collections::VecDeque;

use tailrace_model::{Error, Result, SqlRegion, split_regions};

const OPERATORS: [(&str, &[Ordering]); 7] = [
    ("<=", &[Less, Equal]),
    (">=", &[Greater, Equal]),
    ("<>", &[Less, Greater]),
    ("!=", &[Less, Greater]),
    ("<", &[Less]),
    (">", &[Greater]),
    ("=", &[Equal]),
];

pub enum Predicate<T> {
    IsNull(bool),
    /// True if comparing the value with any of the constants gives one of the orderings.
    Compare(&'static [Ordering], Vec<T>),
}

#[derive(PartialEq)]
enum Token {
    /// A word, a number or an operator.
    Unquoted(String),
    QuotedIdentifier(String),
    StringLiteral(String),
}

struct FilterParser(VecDeque<Token>);

/// Returns each predicate in `sql` with its column name.
pub fn parse(sql: Option<&str>) -> Result<Vec<(String, Predicate<String>)>> {
    let Some(sql) = sql else { return Ok(Vec::new()) };
    let mut parser = FilterParser(tokenize(sql)?);
    parser.parse_conjunction().filter(|_| parser.0.is_empty()).ok_or_else(|| {
        Error::usage("for files, `where` compares columns with constants by =, <>, <, <=, >, >=, IN, BETWEEN or IS [NOT] NULL, joined by AND")
    })
}

fn tokenize(sql: &str) -> Result<VecDeque<Token>> {
    let mut tokens = VecDeque::new();
    for (region, text) in split_regions(sql)? {
        let unquoted = || text[1..text.len() - 1].replace(&text[..1].repeat(2), &text[..1]);
        match region {
            SqlRegion::Comment => {}
            SqlRegion::Identifier => tokens.push_back(Token::QuotedIdentifier(unquoted())),
            SqlRegion::Literal => tokens.push_back(Token::StringLiteral(unquoted())),
            _ => {
                let mut rest = text.trim_start();
                while let Some(first) = rest.chars().next() {
                    let word_end = rest.find(|c: char| !c.is_alphanumeric() && !"_.-+".contains(c));
                    let length = match OPERATORS.iter().find(|(operator, _)| rest.starts_with(operator)) {
                        Some((operator, _)) => operator.len(),
                        None => word_end.unwrap_or(rest.len()).max(first.len_utf8()),
                    };
                    let (token, remainder) = rest.split_at(length);
                    tokens.push_back(Token::Unquoted(token.to_owned()));
                    rest = remainder.trim_start();
                }
            }
        }
    }
    Ok(tokens)
}

impl FilterParser {
    fn consume_token(&mut self, symbol: &str) -> bool {
        let is_match = |token: &mut Token| matches!(token, Token::Unquoted(text) if text.eq_ignore_ascii_case(symbol));
        self.0.pop_front_if(is_match).is_some()
    }

    fn expect_token(&mut self, expected: &str) -> Option<()> {
        self.consume_token(expected).then_some(())
    }

    fn parse_constant(&mut self) -> Option<String> {
        let _ = self.consume_token("date") || self.consume_token("timestamp");
        let is_literal = |text: &str| text.parse::<f64>().is_ok() || matches!(&*text.to_lowercase(), "true" | "false");
        match self.0.pop_front()? {
            Token::StringLiteral(text) => Some(text),
            Token::Unquoted(text) if is_literal(&text) => Some(text),
            _ => None,
        }
    }

    /// `AND` is the only logical operator, so parentheses are ignored.
    fn parse_conjunction(&mut self) -> Option<Vec<(String, Predicate<String>)>> {
        let mut predicates = Vec::new();
        loop {
            while self.consume_token("(") {}
            let (Token::Unquoted(name) | Token::QuotedIdentifier(name)) = self.0.pop_front()? else { return None };
            predicates.extend(self.parse_predicates()?.into_iter().map(|predicate| (name.clone(), predicate)));
            while self.consume_token(")") {}
            if !self.consume_token("and") {
                return Some(predicates);
            }
        }
    }

    fn parse_predicates(&mut self) -> Option<Vec<Predicate<String>>> {
        if self.consume_token("is") {
            let is_null = !self.consume_token("not");
            return self.expect_token("null").map(|()| vec![Predicate::IsNull(is_null)]);
        }
        if self.consume_token("between") {
            let lower_bound = Predicate::Compare(&[Greater, Equal], vec![self.parse_constant()?]);
            self.expect_token("and")?;
            let upper_bound = Predicate::Compare(&[Less, Equal], vec![self.parse_constant()?]);
            return Some(vec![lower_bound, upper_bound]);
        }
        if self.consume_token("in") {
            self.expect_token("(")?;
            let mut constants = vec![self.parse_constant()?];
            while self.consume_token(",") {
                constants.push(self.parse_constant()?);
            }
            return self.expect_token(")").map(|()| vec![Predicate::Compare(&[Equal], constants)]);
        }
        let (_, orderings) = OPERATORS.into_iter().find(|(operator, _)| self.consume_token(operator))?;
        Some(vec![Predicate::Compare(orderings, vec![self.parse_constant()?])])
    }
}
