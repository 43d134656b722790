//! What every part of Tailrace shares: table specifications, column types, tasks, reports and errors. No I/O.

pub mod action;
pub mod capture;
pub mod catalog;
pub mod connections;
pub mod data_type;
pub mod error;
pub mod ids;
pub mod job;
pub mod json_path;
pub mod limits;
pub mod name;
pub mod plan;
pub mod protocol;
pub mod report;
pub mod sql_text;
pub mod text_or_map;
pub mod time_zone;
pub mod topic;

pub use action::*;
pub use capture::*;
pub use catalog::*;
pub use connections::*;
pub use data_type::*;
pub use error::*;
pub use job::*;
pub use json_path::*;
pub use name::*;
pub use plan::*;
pub use protocol::*;
pub use report::*;
pub use sql_text::*;
pub use time_zone::*;
pub use topic::*;
