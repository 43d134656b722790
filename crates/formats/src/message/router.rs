//! Finds the aggregate that a message belongs to.

use std::borrow::Cow;

use tailrace_codec::json;
use tailrace_connector_api::HeaderLookup;
use tailrace_model::{PathSegment, RouteBy};

use super::{MessageFormat, encode_as_text};

type RouteResult<'a> = Result<Option<Cow<'a, str>>, String>;

pub struct Router(Vec<RoutingRule>);

enum RoutingRule {
    Header(String),
    Path {
        selector: Box<dyn MessageFormat>,
        slot: usize,
        /// The field's name, if it is at the top level, where it can be found without parsing the whole message.
        top_level_field: Option<String>,
    },
}

impl Router {
    pub fn new(route_by: &[RouteBy]) -> Self {
        let rules = route_by.iter().map(|route_by| match route_by {
            RouteBy::Header(name) => RoutingRule::Header(name.clone()),
            RouteBy::Path(path) => {
                let mut selector = super::create_format();
                let top_level_field =
                    if let [PathSegment::Field(name)] = &path.segments[..] { Some(name.clone()) } else { None };
                RoutingRule::Path { slot: selector.add_path(&path.segments), selector, top_level_field }
            }
        });
        Self(rules.collect())
    }

    /// Fails if no rule finds an aggregate, and one of them could not read the message.
    pub fn route<'a, 'b: 'a>(&self, value: Option<&'a [u8]>, headers: &HeaderLookup<'_, 'b>) -> RouteResult<'a> {
        let mut outcome = Ok(None);
        for rule in &self.0 {
            match rule.find_aggregate(value, headers) {
                Ok(None) => {}
                Ok(aggregate) => return Ok(aggregate),
                error => outcome = error,
            }
        }
        outcome
    }
}

impl RoutingRule {
    fn find_aggregate<'a, 'b: 'a>(&self, value: Option<&'a [u8]>, headers: &HeaderLookup<'_, 'b>) -> RouteResult<'a> {
        match (self, value) {
            (Self::Header(name), _) => Ok(headers(name).map(encode_as_text)),
            (Self::Path { .. }, None) => Ok(None),
            (Self::Path { selector, slot, top_level_field }, Some(document)) => {
                if let Some(name) = top_level_field.as_ref().and_then(|field| selector.peek(document, field)) {
                    return if name == "null" { Ok(None) } else { json::unquote_value(name).map(Some) };
                }
                let selected = selector.extract(document)?;
                selected
                    .get(*slot)
                    .map(|name| json::unquote_value(name).map(|name| name.into_owned().into()))
                    .transpose()
            }
        }
    }
}
