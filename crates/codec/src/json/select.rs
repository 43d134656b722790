//! Extracts the values at given paths from a JSON document, in one pass and without building a tree.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use foldhash::HashMap;
use serde::de::{DeserializeSeed, Error as _, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tailrace_model::{PathSegment, normalize_field_name};

use super::{FieldName, unquote_value};

/// By slot: the JSON of the selected value, or `None` if it is absent. Every field of a `null` object is `null`.
#[derive(Default)]
pub struct SelectedValues<'a>(Vec<Option<Cow<'a, str>>>);

impl SelectedValues<'_> {
    /// `None` if the value is absent or `null`.
    #[inline(always)]
    pub fn get(&self, slot: usize) -> Option<&str> {
        self.0[slot].as_deref().filter(|json| *json != "null")
    }

    pub fn is_absent(&self, slot: usize) -> bool {
        self.0[slot].is_none()
    }
}

#[derive(Default)]
pub struct JsonSelector {
    root: PathNode,
    slot_count: usize,
}

#[derive(Default)]
struct PathNode {
    slot: Option<usize>,
    /// Set if a string at this node is parsed as embedded JSON. The slot is filled if the node has a value.
    payload_slot: Option<usize>,
    fields: HashMap<String, PathNode>,
    /// By normalized name, each with its exact name.
    fuzzy_fields: HashMap<String, (String, PathNode)>,
    items: BTreeMap<usize, PathNode>,
}

impl JsonSelector {
    fn get_or_insert_node(&mut self, segments: &[PathSegment]) -> &mut PathNode {
        segments.iter().fold(&mut self.root, |node, segment| match segment {
            PathSegment::Field(name) => node.fields.entry(name.clone()).or_default(),
            PathSegment::FuzzyField(name) => {
                let entry = node.fuzzy_fields.entry(normalize_field_name(name));
                &mut entry.or_insert((name.clone(), PathNode::default())).1
            }
            PathSegment::Index(index) => node.items.entry(*index).or_default(),
        })
    }

    fn allocate_slot(&mut self) -> usize {
        self.slot_count += 1;
        self.slot_count - 1
    }

    /// Registers a path, and returns the slot that will contain the value at `segments`.
    pub fn add_path(&mut self, segments: &[PathSegment]) -> usize {
        let slot = self.allocate_slot();
        *self.get_or_insert_node(segments).slot.get_or_insert(slot)
    }

    /// Allows the value at `segments` to be JSON embedded in a string. Returns a slot that is filled if it is present.
    pub fn add_payload(&mut self, segments: &[PathSegment]) -> usize {
        let slot = self.allocate_slot();
        *self.get_or_insert_node(segments).payload_slot.get_or_insert(slot)
    }

    /// Fails unless the whole of `json` is valid, and has objects and arrays where the paths go through them.
    pub fn select<'a>(&self, json: &'a str) -> Result<SelectedValues<'a>, String> {
        let mut selected = SelectedValues(vec![None; self.slot_count]);
        let result = walk(&self.root, json, &mut selected).map(|()| selected);
        result.map_err(|error| if error.is_data() { error.to_string() } else { format!("it is not JSON: {error}") })
    }

    /// Returns the value of the top-level `field`, without parsing the rest of `json`.
    pub fn peek_field<'a>(json: &'a str, field: &str) -> Option<&'a str> {
        let mut value = None;
        // The parser reports an early stop as an error.
        let _ = serde_json::Deserializer::from_str(json).deserialize_map(PeekVisitor { field, value: &mut value });
        value
    }
}

fn walk<'a>(node: &PathNode, json: &'a str, selected: &mut SelectedValues<'a>) -> serde_json::Result<()> {
    let mut parser = serde_json::Deserializer::from_str(json);
    SelectVisitor { node, selected }.deserialize(&mut parser)?;
    parser.end()
}

fn set_null(node: &PathNode, selected: &mut SelectedValues<'_>) {
    if let Some(slot) = node.slot {
        selected.0[slot] = Some("null".into());
    }
    let fuzzy_fields = node.fuzzy_fields.values().map(|(_, child)| child);
    node.fields.values().chain(fuzzy_fields).chain(node.items.values()).for_each(|child| set_null(child, selected));
}

struct SelectVisitor<'w, 'a> {
    node: &'w PathNode,
    selected: &'w mut SelectedValues<'a>,
}

impl<'a> SelectVisitor<'_, 'a> {
    fn mark_payload_present(&mut self) {
        if let Some(slot) = self.node.payload_slot {
            self.selected.0[slot] = Some("".into());
        }
    }

    fn walk_embedded(self, json: &str) -> serde_json::Result<()> {
        let mut inner = SelectedValues(vec![None; self.selected.0.len()]);
        walk(self.node, json, &mut inner)?;
        for (slot, value) in inner.0.into_iter().enumerate().filter(|(_, value)| value.is_some()) {
            self.selected.0[slot] = value.map(|value| value.into_owned().into());
        }
        Ok(())
    }

    fn store_value(mut self, slot: usize, json: &'a str) -> serde_json::Result<()> {
        let PathNode { payload_slot, fields, fuzzy_fields, items, .. } = self.node;
        if payload_slot.is_some() && (json.starts_with("\"{") || json.starts_with("\"[")) {
            return self.walk_embedded(&unquote_value(json).map_err(serde_json::Error::custom)?);
        }
        if json == "null" {
            set_null(self.node, self.selected);
            return Ok(());
        }
        self.selected.0[slot] = Some(json.into());
        self.mark_payload_present();
        if fields.is_empty() && fuzzy_fields.is_empty() && items.is_empty() {
            return Ok(());
        }
        serde_json::Deserializer::from_str(json).deserialize_any(self)
    }
}

impl<'a> DeserializeSeed<'a> for SelectVisitor<'_, 'a> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, parser: D) -> Result<(), D::Error> {
        match self.node.slot {
            Some(slot) => self.store_value(slot, <&RawValue>::deserialize(parser)?.get()).map_err(D::Error::custom),
            None => parser.deserialize_any(self),
        }
    }
}

impl<'a> Visitor<'a> for SelectVisitor<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if self.node.items.is_empty() { "an object" } else { "an array" })
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        set_null(self.node, self.selected);
        Ok(())
    }

    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<(), E> {
        match self.node.payload_slot {
            Some(_) => self.walk_embedded(text).map_err(E::custom),
            None => Err(E::invalid_type(serde::de::Unexpected::Other("a string"), &self)),
        }
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<(), A::Error> {
        self.mark_payload_present();
        let Self { node, selected } = self;
        if node.fields.is_empty() && node.fuzzy_fields.is_empty() && !node.items.is_empty() {
            return Err(A::Error::invalid_type(serde::de::Unexpected::Map, &"an array"));
        }
        while let Some(FieldName(name)) = map.next_key()? {
            let fuzzy_match =
                if node.fuzzy_fields.is_empty() { None } else { node.fuzzy_fields.get(&normalize_field_name(&name)) };
            // An exact name overwrites a fuzzy match, and never the reverse.
            let fuzzy_match = fuzzy_match
                .filter(|(exact, child)| *exact == name || child.slot.is_none_or(|slot| selected.is_absent(slot)))
                .map(|(_, child)| child);
            match (node.fields.get(&*name), fuzzy_match) {
                (None, None) => drop(map.next_value::<IgnoredAny>()?),
                (Some(node), None) | (None, Some(node)) => map.next_value_seed(SelectVisitor { node, selected })?,
                (Some(exact), Some(fuzzy_match)) => {
                    let json = map.next_value::<&RawValue>()?.get();
                    walk(exact, json, selected).map_err(A::Error::custom)?;
                    walk(fuzzy_match, json, selected).map_err(A::Error::custom)?;
                }
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<(), A::Error> {
        self.mark_payload_present();
        let Self { node, selected } = self;
        if node.items.is_empty() && !(node.fields.is_empty() && node.fuzzy_fields.is_empty()) {
            return Err(A::Error::invalid_type(serde::de::Unexpected::Other("an array"), &"an object"));
        }
        for index in 0.. {
            let item = match node.items.get(&index) {
                Some(node) => items.next_element_seed(SelectVisitor { node, selected })?,
                None => items.next_element::<IgnoredAny>()?.map(drop),
            };
            if item.is_none() {
                break;
            }
        }
        Ok(())
    }
}

struct PeekVisitor<'p, 'a> {
    field: &'p str,
    value: &'p mut Option<&'a str>,
}

impl<'a> Visitor<'a> for PeekVisitor<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(FieldName(name)) = map.next_key()? {
            let json = map.next_value::<&RawValue>()?.get();
            if name == self.field {
                *self.value = Some(json);
                break;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tailrace_model::JsonPath;

    use super::*;

    fn select_paths(paths: &[&str], json: &str) -> Result<Vec<Option<String>>, String> {
        let mut selector = JsonSelector::default();
        selector.add_payload(&JsonPath::parse("p").unwrap().segments);
        let slots: Vec<_> =
            paths.iter().map(|path| selector.add_path(&JsonPath::parse(path).unwrap().segments)).collect();
        let selected = selector.select(json)?;
        Ok(slots.iter().map(|slot| selected.get(*slot).map(str::to_owned)).collect())
    }

    #[test]
    fn selected_values_preserve_original_text() {
        let selected =
            select_paths(&["a", "a.b[1]", "c", "d", "a"], r#"{"x":[{}],"\u0061":{"b":[1,1.10e400]},"c":null}"#);
        let object = Some(r#"{"b":[1,1.10e400]}"#.to_owned());
        assert_eq!(selected.unwrap(), [object.clone(), Some("1.10e400".into()), None, None, object]);
    }

    #[test]
    fn payload_may_be_embedded_in_string() {
        let json = r#"{"p":"{\"id\":7}"}"#;
        assert_eq!(select_paths(&["p.id"], json).unwrap(), [Some("7".into())]);
        assert_eq!(select_paths(&["p", "p.id"], json).unwrap(), [Some(r#"{"id":7}"#.into()), Some("7".into())]);
    }

    #[test]
    fn mismatched_document_structure_is_an_error() {
        for json in [r#"{"a":5}"#, r#"{"a":"x"}"#, r#"{"a":[]}"#, "[]", r#"{"a":{"b":1}} x"#, r#"{"a":{"b":1},"#, ""] {
            assert!(select_paths(&["a.b"], json).is_err(), "{json}");
        }
    }
}
