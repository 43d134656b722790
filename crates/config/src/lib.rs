//! Job files and connection files: parsing, validation, and expansion into tables. No I/O.

pub mod address;
pub mod connections;
pub mod job;
pub mod request;
pub mod tls;
mod yaml;

pub use address::*;
pub use connections::*;
pub use job::*;
pub use request::*;
pub use tls::*;

pub use yaml::{from_json_object, parse as from_yaml, to_yaml};
