//! The routing keys and columns that `discover` infers from a sample of a topic's messages.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tailrace_codec::json::{self, JsonSelector, JsonShape};
use tailrace_connector_api::{HeaderLookup, Message};
use tailrace_model::{JsonPath, RouteBy, TopicSpec, normalize_field_name};

use super::Router;

/// Common names of the field that identifies an aggregate, and of the payload field, most likely first.
const ROUTE_NAMES: [&str; 7] =
    ["aggregatename", "aggregatetype", "aggregate", "entityname", "entitytype", "entity", "eventtype"];
const PAYLOAD_NAMES: [&str; 5] = ["payload", "value", "data", "after", "body"];

/// Infers `route_by` and `payload` from the first message that is a JSON object, unless they are configured.
#[derive(Default)]
pub struct TopicSample {
    route_by: Vec<RouteBy>,
    payload: JsonPath,
    inferred_keys: BTreeMap<&'static str, String>,
    readers: Option<(Router, JsonSelector, usize)>,
    aggregates: BTreeMap<Option<String>, (u64, JsonShape)>,
    pub unreadable_count: u64,
}

impl TopicSample {
    pub fn new(topic: &TopicSpec) -> Self {
        Self { route_by: topic.route_by.clone(), payload: topic.payload.clone(), ..Self::default() }
    }

    pub fn add(&mut self, message: Message<'_>, headers: &HeaderLookup<'_, '_>) {
        let Some(value) = message.value else { return };
        let result = json::decode_document(value).ok().and_then(|document| {
            if self.readers.is_none() {
                self.readers = Some(self.infer_routing(document)?);
            }
            let (router, selector, slot) = self.readers.as_ref()?;
            let aggregate = router.route(Some(value), headers).ok()?.map(String::from);
            let selected = selector.select(document).ok()?;
            let (count, shape) = self.aggregates.entry(aggregate).or_default();
            selected.get(*slot).iter().for_each(|payload| shape.add(payload));
            *count += 1;
            Some(())
        });
        self.unreadable_count += u64::from(result.is_none());
    }

    fn infer_routing(&mut self, document: &str) -> Option<(Router, JsonSelector, usize)> {
        let mut shape = JsonShape::default();
        shape.add(document.trim());
        shape.list_fields().next()?;
        let mut find_path = |key, candidates: &[&str], is_object: bool| {
            let fields = || shape.list_fields().filter(|field| field.1 == is_object).map(|(name, _)| name);
            let find_field = |candidate: &&str| fields().find(|name| normalize_field_name(name) == *candidate);
            let path = JsonPath::quote_field(candidates.iter().find_map(find_field)?);
            JsonPath::parse(self.inferred_keys.entry(key).or_insert(path)).ok()
        };
        if self.route_by.is_empty() {
            self.route_by.extend(find_path("route_by", &ROUTE_NAMES, false).map(RouteBy::Path));
        }
        if self.payload == JsonPath::default() && !self.route_by.is_empty() {
            self.payload = find_path("payload", &PAYLOAD_NAMES, true).unwrap_or_default();
        }
        let mut selector = JsonSelector::default();
        selector.add_payload(&self.payload.segments);
        let slot = selector.add_path(&self.payload.segments);
        Some((Router::new(&self.route_by), selector, slot))
    }

    pub fn to_json(&self) -> Value {
        let routed = self.aggregates.iter().filter(|(name, _)| name.is_some() || self.route_by.is_empty());
        let aggregates = routed
            .map(|(name, (count, shape))| json!({"name": name, "messages": count, "columns": shape.infer_columns()}));
        json!({"guessed": self.inferred_keys, "aggregates": aggregates.collect::<Vec<_>>(), "unreadable": self.unreadable_count})
    }
}
