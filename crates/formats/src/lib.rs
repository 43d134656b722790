//! Parsers and writers of file formats and message formats. They do not know where the bytes come from.

pub mod file;
pub mod message;
