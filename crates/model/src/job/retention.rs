//! What a merged table keeps of the rows that its source has changed or deleted.

use serde::{Deserialize, Serialize};

use super::{Deletes, LoadMode, TableSpec};
use crate::{Column, DataType, quote_identifier};

pub const VALID_FROM: &str = "_valid_from";
pub const VALID_TO: &str = "_valid_to";
pub const DELETED_AT: &str = "_deleted_at";

/// The variant names are part of the ledger format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Retention {
    /// `deletes: mark`.
    Mark,
    /// `mode: history`.
    History,
}

impl Retention {
    /// The columns that Tailrace adds. The last is NULL in a current row, and otherwise the time of the row's removal.
    pub fn list_column_names(self) -> &'static [&'static str] {
        match self {
            Self::Mark => &[DELETED_AT],
            Self::History => &[VALID_FROM, VALID_TO],
        }
    }

    pub fn list_columns(self) -> impl Iterator<Item = Column> {
        self.list_column_names().iter().map(|name| Column::new(*name, DataType::from_name("timestamptz")))
    }

    pub fn get_end_column(self) -> &'static str {
        if self == Self::History { VALID_TO } else { DELETED_AT }
    }

    /// Returns the values of [`Self::list_columns`] for a row that was written at `start` and removed at `end`.
    pub fn list_values<T>(self, start: T, end: Option<T>) -> impl Iterator<Item = Option<T>> {
        [Some(start), end].into_iter().skip(usize::from(self == Self::Mark))
    }

    pub fn get_key_text(self) -> &'static str {
        if self == Self::History { "mode: history" } else { "deletes: mark" }
    }
}

impl TableSpec {
    pub fn get_retention(&self) -> Option<Retention> {
        match (self.config.mode, self.config.deletes) {
            (Some(LoadMode::History), _) => Some(Retention::History),
            (_, Some(Deletes::Mark)) => Some(Retention::Mark),
            _ => None,
        }
    }

    /// Returns the mode as the job file spells it.
    pub fn get_configured_mode(&self) -> LoadMode {
        self.config.mode.unwrap_or(self.mode)
    }

    /// Returns a condition for the target's rows that the source still has, if the target also keeps others.
    pub fn build_current_row_condition(&self) -> Option<String> {
        self.get_retention().map(|retention| format!("{} IS NULL", quote_identifier(retention.get_end_column())))
    }

    /// Like [`Self::build_current_row_condition`], for a table with `columns`, which may not have been loaded with the
    /// retention yet.
    pub fn build_current_row_condition_for<'a>(&self, columns: impl IntoIterator<Item = &'a Column>) -> Option<String> {
        let end_column = self.get_retention()?.get_end_column();
        columns.into_iter().find(|column| column.name == end_column).and(self.build_current_row_condition())
    }
}
