//! Conversions of values: canonical text, `COPY` rows, JSON and typed Arrow, and the checks against a target's types.

pub mod convert;
pub mod json;
pub mod text;
pub mod typed;
pub mod value;
