//! Reduces a table's consecutive changes to the keys to remove from the target, and the rows to insert.

use indexmap::IndexMap;
use tailrace_connector_api::{Cell, Cells};
use tailrace_model::Retention;

/// One change to a row. Keys and rows are the bytes of a [`tailrace_connector_api::RowImage`].
#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub time: i64,
    pub old_key: Option<&'a [u8]>,
    pub new_row: Option<&'a [u8]>,
    /// Whether `new_row` has a [`Cell::Unchanged`].
    pub is_partial: bool,
}

impl<'a> Record<'a> {
    /// Returns the number of bytes appended. An image is never empty, so a length of zero means `None`.
    pub fn encode(self, out: &mut Vec<u8>) -> usize {
        let start = out.len();
        out.extend_from_slice(&self.time.to_le_bytes());
        out.push(self.is_partial.into());
        for image in [self.old_key, self.new_row].map(Option::unwrap_or_default) {
            out.extend_from_slice(&(image.len() as u32).to_le_bytes());
            out.extend_from_slice(image);
        }
        out.len() - start
    }

    fn decode(bytes: &mut &'a [u8]) -> Option<Self> {
        let (time, rest) = bytes.split_first_chunk()?;
        let (is_partial, rest) = rest.split_first()?;
        let mut images = Cells(rest);
        let mut read_image = || images.next()?.get_text().filter(|image| !image.is_empty());
        let record = Self {
            time: i64::from_le_bytes(*time),
            old_key: read_image(),
            new_row: read_image(),
            is_partial: *is_partial == 1,
        };
        *bytes = images.0;
        Some(record)
    }
}

#[derive(Clone, Copy)]
pub struct CompactionRules {
    pub key_column_count: usize,
    pub applies_deletes: bool,
    pub retention: Option<Retention>,
}

enum RowValues<'a> {
    Logged(&'a [u8]),
    /// Some values come from an earlier version. They are not copied, since each may be large.
    Inherited(Box<[Cell<'a>]>),
}

/// A row to insert.
pub struct Version<'a> {
    /// In [`CompactedChanges::versions`].
    pub index: u32,
    pub key_index: u32,
    /// If the row has a [`Cell::Unchanged`]: the index of the key whose row in the target has the value.
    pub origin_index: Option<u32>,
    values: RowValues<'a>,
    pub start_time: i64,
    pub end_time: Option<i64>,
}

impl<'a> Version<'a> {
    /// Replaces the content of `cells`.
    pub fn read_cells(&self, cells: &mut Vec<Cell<'a>>) {
        cells.clear();
        match &self.values {
            RowValues::Logged(bytes) => cells.extend(Cells(bytes)),
            RowValues::Inherited(values) => cells.extend_from_slice(values),
        }
    }
}

pub struct KeyState {
    /// When the key's row in the target was first changed. `None` if the target cannot have one.
    pub removal_time: Option<i64>,
    latest_version: Option<u32>,
}

pub struct CompactedChanges<'a> {
    rules: CompactionRules,
    pub keys: IndexMap<&'a [u8], KeyState, foldhash::fast::RandomState>,
    /// `None` for a version that the target does not need.
    pub versions: Vec<Option<Version<'a>>>,
}

impl<'a> CompactedChanges<'a> {
    pub fn new(mut records: &'a [u8], rules: CompactionRules) -> Self {
        let mut changes = Self { rules, keys: IndexMap::default(), versions: Vec::new() };
        while let Some(record) = Record::decode(&mut records) {
            changes.apply_record(record);
        }
        if rules.retention == Some(Retention::Mark) {
            let mut has_version = vec![false; changes.keys.len()];
            for slot in changes.versions.iter_mut().rev() {
                slot.take_if(|version| std::mem::replace(&mut has_version[version.key_index as usize], true));
            }
        }
        changes
    }

    fn get_or_insert_key(&mut self, key: &'a [u8], removal_time: Option<i64>) -> u32 {
        let entry = self.keys.entry(key);
        let key_index = entry.index() as u32;
        entry.or_insert(KeyState { removal_time, latest_version: None });
        key_index
    }

    fn get_latest_version(&self, key_index: u32) -> Option<&Version<'a>> {
        self.versions[self.keys[key_index as usize].latest_version? as usize].as_ref()
    }

    fn apply_record(&mut self, Record { time, old_key, new_row, is_partial }: Record<'a>) {
        let CompactionRules { key_column_count, applies_deletes, retention } = self.rules;
        let new_key = new_row.map(|row| Cells(row).get_prefix(key_column_count));
        let old_index = old_key.map(|key| self.get_or_insert_key(key, Some(time)));
        let kept_index = old_index.filter(|_| old_key == new_key);
        let version = new_row.zip(new_key).map(|(row, key)| {
            let may_have_deleted_row = !applies_deletes || retention == Some(Retention::Mark);
            let key_index =
                kept_index.unwrap_or_else(|| self.get_or_insert_key(key, may_have_deleted_row.then_some(time)));
            let previous = old_index.and_then(|index| self.get_latest_version(index));
            let (values, origin_index) = match previous {
                _ if !is_partial => (RowValues::Logged(row), None),
                None => (RowValues::Logged(row), old_index),
                Some(previous) => inherit_values(row, previous),
            };
            // Without history, an update continues its row, so the row was visible even if this transaction deletes it.
            let is_continued = kept_index.is_some() && retention != Some(Retention::History);
            let start_time =
                if is_continued { previous.map_or(i64::MIN, |previous| previous.start_time) } else { time };
            Version { index: self.versions.len() as u32, key_index, origin_index, values, start_time, end_time: None }
        });
        if let Some(key_index) = old_index.filter(|_| kept_index.is_none() && applies_deletes) {
            self.end_latest_version(key_index, retention.map(|_| time));
        }
        if let Some(version) = version {
            // A deleted row is kept for now, since the transaction may delete its successor too.
            let is_deleted = self.get_latest_version(version.key_index).is_some_and(|latest| latest.end_time.is_some());
            if !is_deleted {
                self.end_latest_version(version.key_index, (retention == Some(Retention::History)).then_some(time));
            }
            self.keys[version.key_index as usize].latest_version = Some(version.index);
            self.versions.push(Some(version));
        }
    }

    /// Discards the version, unless there is an `end_time` and other transactions could see the version before it.
    fn end_latest_version(&mut self, key_index: u32, end_time: Option<i64>) {
        let Some(index) = self.keys[key_index as usize].latest_version else { return };
        let slot = &mut self.versions[index as usize];
        match (slot.as_mut(), end_time) {
            (Some(version), Some(time)) if version.start_time != time => _ = version.end_time.get_or_insert(time),
            _ => *slot = None,
        }
    }
}

fn inherit_values<'a>(row: &'a [u8], previous: &Version<'a>) -> (RowValues<'a>, Option<u32>) {
    let mut cells = Vec::new();
    previous.read_cells(&mut cells);
    cells.iter_mut().zip(Cells(row)).filter(|(_, new)| *new != Cell::Unchanged).for_each(|(cell, new)| *cell = new);
    let origin_index = previous.origin_index.filter(|_| cells.contains(&Cell::Unchanged));
    (RowValues::Inherited(cells.into()), origin_index)
}

#[cfg(test)]
mod tests {
    use tailrace_connector_api::RowImage;

    use super::*;

    const UNCHANGED: &str = "?";

    /// Each change is a time, the old key and the new row, in which an empty string means `None`.
    fn compact(changes: &[(i64, &str, &str)], retention: Option<Retention>) -> Vec<String> {
        let build_image = |text: &str| {
            let mut image = RowImage::default();
            for value in text.split(',').filter(|value| !value.is_empty()) {
                image.push(if value == UNCHANGED { Cell::Unchanged } else { Cell::Text(value.as_bytes()) });
            }
            image
        };
        let mut records = Vec::new();
        for (time, old, new) in changes {
            let [old, new] = [old, new].map(|text| build_image(text));
            let is_partial = new.has_unchanged_cells();
            Record { time: *time, old_key: Some(old.as_bytes()), new_row: Some(new.as_bytes()), is_partial }
                .encode(&mut records);
        }
        let changes =
            CompactedChanges::new(&records, CompactionRules { key_column_count: 1, applies_deletes: true, retention });
        let format_cell =
            |cell: Cell| cell.get_text().map_or(UNCHANGED.into(), |text| String::from_utf8(text.to_vec()).unwrap());
        let format_key = |index: usize| format_cell(Cells(changes.keys.get_index(index).unwrap().0).next().unwrap());
        let removed = (0..changes.keys.len()).filter(|index| changes.keys[*index].removal_time.is_some());
        let rows = changes.versions.iter().flatten().map(|version| {
            let mut cells = Vec::new();
            version.read_cells(&mut cells);
            let origin = version.origin_index.map(|index| format!(" from {}", format_key(index as usize)));
            let end = version.end_time.map(|time| format!(" until {time}"));
            Vec::from_iter(cells.into_iter().map(format_cell)).join(",")
                + &String::from_iter(origin.into_iter().chain(end))
        });
        removed.map(|index| format!("remove {}", format_key(index))).chain(rows).collect()
    }

    #[test]
    fn unchanged_value_follows_its_row_through_key_changes() {
        assert_eq!(compact(&[(1, "", "a,1,big"), (2, "a", "b,2,?")], None), ["b,2,big"]);
        let swap = [(1, "a", "c,1,?"), (1, "b", "a,2,?"), (1, "c", "b,3,?")];
        assert_eq!(compact(&swap, None), ["remove a", "remove b", "a,2,? from b", "b,3,? from a"]);
    }

    #[test]
    fn history_has_one_version_for_each_transaction() {
        let changes = [(1, "a", "a,1"), (1, "a", "a,2"), (2, "a", ""), (3, "", "a,3"), (4, "", "b,1"), (4, "b", "")];
        assert_eq!(compact(&changes, Some(Retention::History)), ["remove a", "a,2 until 2", "a,3"]);
    }

    #[test]
    fn mark_ignores_a_row_that_had_the_key_only_within_a_transaction() {
        let changes = [(1, "a", "a,1"), (2, "a", ""), (2, "", "a,2"), (2, "a", "")];
        assert_eq!(compact(&changes, Some(Retention::Mark)), ["remove a", "a,1 until 2"]);
    }

    #[test]
    fn mark_keeps_the_last_values_of_a_row_that_was_visible() {
        let changes = [(1, "a", "a,1"), (1, "a", ""), (2, "", "b,1"), (2, "b", ""), (3, "c", ""), (4, "", "c,2")];
        assert_eq!(
            compact(&changes, Some(Retention::Mark)),
            ["remove a", "remove b", "remove c", "a,1 until 1", "c,2"]
        );
    }
}
