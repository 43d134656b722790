//! A value that is written either as a map, or as a string that is shorthand for its main field.

use std::marker::PhantomData;

use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

pub enum TextOrMap<T> {
    Text(String),
    Map(T),
}

/// Unlike an untagged enum, this preserves the map's deserialization errors and their line numbers.
pub fn deserialize<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
    expected: &'static str,
) -> Result<TextOrMap<T>, D::Error> {
    deserializer.deserialize_any(TextOrMapVisitor(expected, PhantomData))
}

struct TextOrMapVisitor<T>(&'static str, PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for TextOrMapVisitor<T> {
    type Value = TextOrMap<T>;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(TextOrMap::Text(text.to_owned()))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(map)).map(TextOrMap::Map)
    }
}
