//! One entry under `tables`, before defaults and parameters are applied.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::*;
use crate::DataType;

/// Where a key is valid. An entry with a key outside its scopes is an error.
#[derive(Clone, Copy, PartialEq)]
pub enum KeyScope {
    /// An entry that reads a table or a query.
    Sql,
    Files,
    Topic,
    FlightRead,
    FlightWrite,
    /// The sink must also declare the key, in [`super::TableSpec::check_target_options`].
    TargetOption,
}

/// Declares the keys once, so that `defaults` applies to all of them. Run fingerprints hash the configured keys in this
/// order, so a key may be inserted anywhere, but existing keys must keep their relative order.
macro_rules! keys {
    ($($(#[$attribute:meta])* $key:ident: $type:ty => [$($scope:ident),*],)*) => {
        /// A table to load.
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct TableConfig {
            $($(#[$attribute])* #[serde(skip_serializing_if = "Option::is_none")] pub $key: Option<$type>,)*
        }

        impl TableConfig {
            pub fn with_defaults(self, defaults: &Self) -> Self {
                Self { $($key: self.$key.or_else(|| defaults.$key.clone()),)* }
            }

            /// Resets the keys that files read, and SQL sources do not, to their values in `own`.
            pub fn reset_file_keys(&mut self, own: &Self) {
                let is_file_key = |scopes: &[KeyScope]| scopes.contains(&KeyScope::Files) && !scopes.contains(&KeyScope::Sql);
                $(if is_file_key(&[$(KeyScope::$scope),*]) { self.$key.clone_from(&own.$key) })*
            }

            /// The keys that are set, as a job file spells them, each with its scopes.
            pub fn list_keys(&self) -> impl Iterator<Item = (&'static str, &'static [KeyScope])> {
                let keys = [$(self.$key.is_some().then_some((stringify!($key), &[$(KeyScope::$scope),*] as &[_])),)*];
                keys.into_iter().flatten().map(|(key, scopes)| (if key == "filter" { "where" } else { key }, scopes))
            }

            pub fn find_key_outside(&self, scope: KeyScope) -> Option<(&'static str, &'static [KeyScope])> {
                self.list_keys().find(|(_, scopes)| !scopes.contains(&scope))
            }
        }
    };
}

keys! {
    /// A table, a view, a path, or a pattern with `*` and `?`; for a topic, an aggregate.
    from: String => [Sql, Files, Topic, FlightRead],
    /// A query to load instead of a table.
    query: String => [Sql, Files, FlightRead],
    /// Names or patterns that a wildcard leaves out.
    except: StringList => [Sql, Files, FlightWrite],
    /// The target table or directory; may use `{source}`, `{schema}` and `{table}`.
    into: String => [Sql, Files, Topic, FlightWrite],
    /// Another source connection for this table.
    source: String => [Sql, Files, Topic, FlightRead],
    /// Another target connection for this table.
    target: String => [Sql, Files, Topic, FlightWrite],
    /// How incoming rows are combined with the target's existing rows.
    mode: LoadMode => [Sql, Files, Topic, FlightWrite],
    /// The slice that `replace` replaces; a row outside it is an error. `true` means the whole table.
    replace_where: String => [Sql, Files, FlightWrite, TargetOption],
    /// How `replace` empties the table.
    replace_by: ReplaceBy => [Sql, Files, FlightWrite],
    /// The columns that identify a row.
    key: StringList => [Sql, Files, Topic, FlightWrite],
    /// The column that says which row of a key is newest.
    version_by: String => [Sql, Files, FlightWrite],
    /// The column that an incremental load follows.
    cursor: String => [Sql, Files, TargetOption],
    /// The cursor's first value, inclusive, or `target` for the target's maximum.
    initial: Scalar => [Sql, Files, FlightWrite],
    /// How far below the saved cursor to read again: a duration such as `2h`, or a number.
    lookback: Scalar => [Sql, Files, FlightWrite],
    /// `false` trusts the cursor and its index, instead of scanning the table for rows written with an old value.
    find_backdated: bool => [Sql, Files, FlightWrite],
    /// Whether to remove the target's rows whose keys the source no longer has; `mark` keeps them with `_deleted_at`.
    deletes: Deletes => [Sql, Files, Topic, FlightWrite],
    /// A list of column names, or an SQL select list.
    select: SelectList => [Sql, Files, FlightRead],
    /// A row filter, run by the source.
    #[serde(rename = "where")]
    filter: String => [Sql, Files, FlightRead],
    /// Target types, by column name; for a topic, by path.
    #[schemars(with = "Option<IndexMap<String, String>>")]
    columns: IndexMap<String, DataType> => [Sql, Files, Topic, FlightRead, FlightWrite],
    /// For a topic: a table in the target whose columns to take.
    like: String => [Topic, FlightWrite],
    /// For a topic: the paths of the columns that are not named after their fields.
    paths: IndexMap<String, String> => [Topic, FlightWrite],
    /// New column names: for files, by the name in the file; for a topic, for the columns that Tailrace adds.
    rename: IndexMap<String, String> => [Files, Topic, FlightRead, FlightWrite],
    /// For a topic: a path in the message, and the values there that mean a delete.
    delete_when: IndexMap<String, Scalars> => [Topic, FlightWrite],
    /// For a merged table of a topic: whether it receives the tombstones that have no routing header.
    tombstones: bool => [Topic, FlightWrite],
    /// For JSON: the unit of times that are numbers, or a map from column to unit.
    epoch: EpochUnits => [Files, Topic, FlightRead, FlightWrite],
    /// The format of output files, and of input files whose extension does not identify it.
    format: Format => [Sql, Files, Topic, FlightRead, FlightWrite],
    /// How the files to write are compressed.
    compression: Compression => [Sql, Files, Topic, FlightWrite],
    /// For delimited text: what separates values.
    delimiter: String => [Sql, Files, Topic, FlightRead, FlightWrite],
    /// For delimited text: the character around a value, or nothing.
    quote: String => [Files, FlightRead, FlightWrite],
    /// For delimited text: the character that escapes the next one, or nothing.
    escape: String => [Files, FlightRead, FlightWrite],
    /// For delimited text: whether the first row names the columns.
    header: bool => [Sql, Files, Topic, FlightRead, FlightWrite],
    /// For delimited text: the lines to skip before anything else.
    skip_rows: usize => [Files, FlightRead, FlightWrite],
    /// For delimited text: the lines to skip at the end, not counting blank ones.
    skip_footer: usize => [Files, FlightRead, FlightWrite],
    /// For text files and an SQL_ASCII database: the encoding, such as `windows-1251`.
    encoding: String => [Sql, Files, FlightRead, FlightWrite],
    /// For delimited text: the decimal mark.
    decimal: char => [Files, FlightRead, FlightWrite],
    /// For delimited text: how dates are written, such as `%m/%d/%Y`.
    date_format: String => [Files, FlightRead, FlightWrite],
    /// For delimited text: the unquoted text that means NULL.
    null_text: String => [Files, FlightRead, FlightWrite],
    /// The directory that files are moved to once they are loaded.
    archive: String => [Files, FlightWrite],
    /// The marker file that shows a file to be complete, such as `_SUCCESS` or `{file}.done`.
    done_file: String => [Files, FlightWrite],
    /// Whether several files are parts of one delivery, or the newest supersedes the others.
    multiple_files: MultipleFiles => [Files, FlightWrite],
    /// The time zone of the target's `timestamp` columns, such as `Europe/Moscow`.
    target_time_zone: String => [Sql, Files, FlightWrite],
    /// What to put in place of the NUL character, which PostgreSQL cannot store.
    replace_nul: String => [Sql, Files, FlightWrite],
    /// Truncate fractional seconds to the target's precision, instead of failing.
    trim_times: bool => [Sql, Files, Topic, FlightRead, FlightWrite],
    /// Load the rows that row-level security lets the role see, instead of failing.
    allow_row_security: bool => [Sql, Files, FlightRead, FlightWrite],
    /// The column to split on.
    split_by: String => [Sql, Files, FlightRead],
    /// The approximate number of rows per split.
    split_rows: std::num::NonZeroU64 => [Sql, Files, FlightRead, FlightWrite],
    /// Whether all splits are read from one snapshot.
    consistency: Consistency => [Sql, Files, FlightRead, FlightWrite],
    /// The distribution key of a table that Tailrace creates, or `random` or `replicated`.
    distributed_by: StringList => [Sql, Files, Topic, FlightWrite, TargetOption],
    /// What follows `PARTITION BY` in a table that Tailrace creates on Greenplum or ClickHouse.
    partition_by: String => [Sql, Files, Topic, FlightWrite, TargetOption],
    /// The order in which staged rows enter the target; on ClickHouse, the sorting key.
    order_by: StringList => [Sql, Files, Topic, FlightWrite, TargetOption],
    /// The storage of a table that Tailrace creates on Greenplum.
    storage: Storage => [Sql, Files, Topic, FlightWrite, TargetOption],
    /// The engine of a table that Tailrace creates on ClickHouse.
    engine: String => [Sql, Files, Topic, FlightWrite, TargetOption],
    /// How rows are transferred from Greenplum.
    read_path: LoadPath => [Sql, Files, FlightRead, FlightWrite],
    /// How rows are transferred to Greenplum.
    load_path: LoadPath => [Sql, Files, Topic, FlightWrite],
    /// Which changes to the source's columns may be applied to the target.
    schema_changes: SchemaChanges => [Sql, Files, Topic, FlightWrite],
    /// Rows, or a share such as `1%`, that may go to the rejects table before the table fails.
    max_rejects: RejectLimit => [Sql, Files, Topic, FlightWrite],
    /// The share of its rows that the table may lose in one run.
    max_shrink: Fraction => [Sql, Files, FlightWrite],
    /// SQL run on the target in the publishing transaction, before the rows change.
    before: StringList => [Sql, Files, FlightWrite, TargetOption],
    /// SQL run on the target in the publishing transaction, after the rows change.
    after: StringList => [Sql, Files, FlightWrite, TargetOption],
    /// Tables of this job that must be published first.
    needs: StringList => [Sql, Files],
    /// Columns that record the load in each row.
    audit_columns: Vec<AuditColumn> => [Sql, Files, Topic, FlightWrite],
    /// For dbt: the aggregate that this table belongs to.
    entity: String => [Sql, Files, Topic, FlightWrite],
    /// For dbt: tags.
    tags: StringList => [Sql, Files, Topic, FlightWrite],
    /// For dbt: the key of a versioned dictionary.
    business_key: StringList => [Sql, Files, Topic, FlightWrite],
    /// `false` keeps the entry and skips it.
    active: bool => [Sql, Files, Topic],
}
