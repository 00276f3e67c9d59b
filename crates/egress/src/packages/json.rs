//! JSON that is parsed one level at a time, so that a large index takes little more than its text.

use std::borrow::Cow;
use std::fmt;

use jiff::Timestamp;
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

/// In one object or array. The largest conda channel has about a million.
const MAX_MEMBERS: usize = 3_000_000;

/// An object's members in their order, or an array's with empty names.
#[derive(Clone, Default)]
pub(super) struct Members<'a> {
    pub(super) all: Vec<(String, Cow<'a, RawValue>)>,
    is_array: bool,
}

impl<'a> Members<'a> {
    pub(super) fn of(value: &'a RawValue) -> Option<Self> {
        serde_json::from_str(value.get()).ok()
    }

    pub(super) fn raw(&self, name: &str) -> Option<&RawValue> {
        self.all.iter().rfind(|(own, _)| own == name).map(|(_, value)| &**value)
    }

    pub(super) fn get<'b, T: Deserialize<'b>>(&'b self, name: &str) -> Option<T> {
        serde_json::from_str(self.raw(name)?.get()).ok()
    }

    pub(super) fn date(&self, name: &str) -> Option<Timestamp> {
        date(&self.get::<String>(name)?)
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.all.retain(|(own, _)| own != name);
    }

    pub(super) fn set(&mut self, name: &str, value: &impl Serialize) {
        self.remove(name);
        self.all
            .extend(serde_json::value::to_raw_value(value).map(|it| (name.into(), Cow::Owned(it))));
    }

    pub(super) fn to_vec(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }
}

/// A time without a zone is in UTC.
pub(super) fn date(text: &str) -> Option<Timestamp> {
    text.parse().or_else(|_| format!("{text}Z").parse()).ok()
}

impl Serialize for Members<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.is_array {
            true => serializer.collect_seq(self.all.iter().map(|(_, value)| value)),
            false => serializer.collect_map(self.all.iter().map(|(name, value)| (name, value))),
        }
    }
}

impl<'a> Deserialize<'a> for Members<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'a> Members<'a> {
    fn collect<E: de::Error>(
        mut self,
        mut next: impl FnMut() -> Result<Option<(String, &'a RawValue)>, E>,
    ) -> Result<Self, E> {
        while let Some((name, value)) = next()? {
            if self.all.len() == MAX_MEMBERS {
                return Err(E::custom("it has too many members"));
            }
            self.all.push((name, Cow::Borrowed(value)));
        }
        Ok(self)
    }
}

impl<'a> Visitor<'a> for Members<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self, A::Error> {
        self.collect(|| map.next_entry())
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut seq: A) -> Result<Self, A::Error> {
        Self { is_array: true, ..self }
            .collect(|| Ok(seq.next_element()?.map(|it| (String::new(), it))))
    }
}
