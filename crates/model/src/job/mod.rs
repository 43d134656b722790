//! The specification of one table: its keys, their values, and its source.

mod entry;
mod files;
mod retention;
mod table;
mod topic;
mod topic_columns;
mod values;

pub use entry::{KeyScope, TableConfig};
pub use files::{FileName, derive_table_name, format_path, is_path, normalize_relative_path};
pub use retention::{DELETED_AT, Retention, VALID_FROM, VALID_TO};
pub use table::{QUERY_SOURCE_KEY, SourceSpec, TableSpec};
pub use topic::{MessageFilter, RouteBy, Subscription, TopicSpec, aggregate_to_table_name, to_snake_case};
pub use topic_columns::MetadataColumn;
pub use values::*;
