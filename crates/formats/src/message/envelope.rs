//! Extracts a table's fields from a message, and determines the row operation.

use tailrace_codec::json::{self, SelectedValues};
use tailrace_connector_api::RowOperation;
use tailrace_model::{JsonPath, PathSegment, Result, TableConfig};

use super::MessageFormat;
use super::layout::ColumnSource;

/// In change events: the name of the field with the new row, and of its sibling with the previous one.
const ROW_IMAGES: [(&str, &str); 2] = [("after", "before"), ("new", "old")];

pub struct Envelope {
    current: Extractor,
    /// For deletes that have no payload.
    previous: Option<Extractor>,
    delete_when: Vec<(usize, Vec<String>)>,
    /// A message must have at least one of these slots. Each has its field's name.
    required: Vec<(usize, String)>,
}

struct Extractor {
    selector: Box<dyn MessageFormat>,
    /// By column.
    slots: Vec<Option<usize>>,
    payload_slot: Option<usize>,
}

/// One message's values, by column.
pub struct FieldValues<'a> {
    selected: SelectedValues<'a>,
    slots: &'a [Option<usize>],
}

impl FieldValues<'_> {
    /// `None` if the field is absent or `null`.
    #[inline(always)]
    pub fn get(&self, column: usize) -> Option<&str> {
        self.selected.get(self.slots[column]?)
    }

    pub fn is_absent(&self, column: usize) -> bool {
        self.slots[column].is_some_and(|slot| self.selected.is_absent(slot))
    }
}

impl Extractor {
    fn new(column_sources: &[ColumnSource], payload: &[PathSegment]) -> Self {
        let mut selector = super::create_format();
        let mut payload_slot = None;
        let slots = Vec::from_iter(column_sources.iter().map(|column_source| match column_source {
            ColumnSource::Metadata(_) => None,
            ColumnSource::Field(path) if path.is_absolute => Some(selector.add_path(&path.segments)),
            ColumnSource::Field(path) => {
                payload_slot = Some(selector.add_payload(payload));
                Some(selector.add_path(&[payload, &path.segments].concat()))
            }
        }));
        Self { selector, slots, payload_slot }
    }

    fn extract<'a>(&'a self, document: &'a [u8]) -> Result<FieldValues<'a>, String> {
        Ok(FieldValues { selected: self.selector.extract(document)?, slots: &self.slots })
    }
}

impl Envelope {
    /// `None` if the table reads no field, so that messages need not be JSON.
    pub fn new(column_sources: &[ColumnSource], payload: &JsonPath, config: &TableConfig) -> Result<Option<Self>> {
        let mut current = Extractor::new(column_sources, &payload.segments);
        let mut delete_when = Vec::new();
        for (path, values) in config.delete_when.iter().flatten() {
            delete_when.push((current.selector.add_path(&JsonPath::parse(path)?.segments), values.0.clone()));
        }
        let previous = payload.segments.split_last().and_then(|(last, parent)| {
            let (_, old) = ROW_IMAGES.iter().find(|(new, _)| *last == PathSegment::Field((*new).to_owned()))?;
            Some(Extractor::new(column_sources, &[parent, &[PathSegment::Field((*old).to_owned())]].concat()))
        });
        // Without `payload`, absolute paths are excluded: they do not show that other fields are in the right object.
        let required = column_sources.iter().zip(&current.slots).filter_map(|(source, slot)| match source {
            ColumnSource::Field(path) if !(path.is_absolute && payload.segments.is_empty()) => {
                let segments = path.segments.iter().take(1).cloned().collect();
                Some(((*slot)?, JsonPath { is_absolute: false, segments }.to_column_name()))
            }
            _ => None,
        });
        let required = required.collect();
        let reads_fields = current.slots.iter().any(Option::is_some) || !delete_when.is_empty();
        Ok(reads_fields.then_some(Self { current, previous, delete_when, required }))
    }

    pub fn read<'a>(&'a self, document: &'a [u8]) -> Result<(FieldValues<'a>, RowOperation), String> {
        let values = self.current.extract(document)?;
        let is_delete = |(slot, expected): &(usize, Vec<String>)| {
            let value = values.selected.get(*slot).and_then(|json| json::unquote_value(json).ok());
            value.is_some_and(|value| expected.iter().any(|expected| *expected == value))
        };
        let lacks_payload = self.current.payload_slot.is_some_and(|slot| values.selected.is_absent(slot));
        if self.delete_when.iter().any(is_delete) {
            let previous = self.previous.as_ref().filter(|_| lacks_payload);
            return Ok((previous.map_or(Ok(values), |previous| previous.extract(document))?, RowOperation::Delete));
        }
        if lacks_payload {
            return Err("the message has nothing at `payload`".to_owned());
        }
        if self.required.iter().all(|(slot, _)| values.selected.is_absent(*slot)) {
            self.check_may_lack_all(document)?;
        }
        Ok((values, RowOperation::Insert))
    }

    /// A table's only field may be optional, unless the message has it at another path.
    #[cold]
    fn check_may_lack_all(&self, document: &[u8]) -> Result<(), String> {
        let occurs_in_document = |name| {
            let quoted_names = [format!("\"{name}\""), format!("\"{name}\\\"")];
            quoted_names.iter().any(|quoted| memchr::memmem::find(document, quoted.as_bytes()).is_some())
        };
        match &self.required[..] {
            [] => Ok(()),
            [(_, name)] if !occurs_in_document(name) => Ok(()),
            [(_, name), ..] => Err(format!(
                "the message has none of the table's fields, such as \"{name}\"; set `payload` to the object that has them"
            )),
        }
    }
}
