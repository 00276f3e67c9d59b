//! The `filters` of a listing.

use std::collections::BTreeMap;

use coppice_protocol::api::StringMap;
use jiff::{SignedDuration, Timestamp};
use regex_automata::meta::Regex;
use serde::Deserialize;

use crate::error::{Error, Result};
use crate::wire::Params;

/// Go's clients send a set, and docker-py a list.
#[derive(Deserialize)]
#[serde(untagged)]
enum Values {
    List(Vec<String>),
    Set(BTreeMap<String, bool>),
}

pub(crate) struct Filters {
    values: BTreeMap<String, Vec<String>>,
    names: Vec<Regex>,
    until: Option<Timestamp>,
}

/// An age such as `1h30m`, seconds since the Unix epoch, or a date and time with its zone.
fn time(text: &str) -> Result<Timestamp> {
    let ago = text.parse().and_then(|age: SignedDuration| Timestamp::now().checked_sub(age));
    ago.or_else(|_| format!("{text}s").parse().and_then(Timestamp::from_duration))
        .or_else(|_| text.parse())
        .map_err(|_| {
            Error::invalid(format!(
                "until is an age such as 24h, or a time with its zone, not {text:.64}"
            ))
        })
}

impl Filters {
    /// `label` is always known.
    pub(crate) fn parse(params: &Params, known: &[&str]) -> Result<Self> {
        let given: BTreeMap<String, Values> = params.json("filters")?;
        if let Some(name) = given.keys().find(|name| *name != "label" && !known.contains(&&***name))
        {
            return Err(Error::refused(format_args!("the filter '{name:.64}' here"), ""));
        }
        let listed = |(name, values)| match values {
            Values::List(list) => (name, list),
            Values::Set(set) => (name, set.into_keys().collect()),
        };
        let values: BTreeMap<_, Vec<String>> = given.into_iter().map(listed).collect();
        // As in Docker, a pattern that is malformed matches only itself.
        let names =
            values.get("name").into_iter().flatten().filter_map(|it| Regex::new(it).ok()).collect();
        let until =
            values.get("until").and_then(|all| all.first()).map(|it| time(it)).transpose()?;
        Ok(Self { values, names, until })
    }

    pub(crate) fn allows_pruning(&self, labels: &StringMap, created_at: Timestamp) -> bool {
        self.allows_labels(labels) && self.until.is_none_or(|until| created_at < until)
    }

    pub(crate) fn values(&self, name: &str) -> &[String] {
        self.values.get(name).map_or(&[], |values| values)
    }

    /// Whether there is no such filter, or one of its values matches.
    pub(crate) fn any(&self, name: &str, matches: impl Fn(&str) -> bool) -> bool {
        self.values(name).is_empty() || self.values(name).iter().any(|value| matches(value))
    }

    pub(crate) fn flag(&self, name: &str) -> Option<bool> {
        self.values(name).first().map(|value| ["1", "true"].contains(&&*value.to_lowercase()))
    }

    pub(crate) fn allows_name(&self, name: &str) -> bool {
        self.any("name", |value| value == name) || self.names.iter().any(|it| it.is_match(name))
    }

    /// Unlike other filters' values, every label must match.
    pub(crate) fn allows_labels(&self, labels: &StringMap) -> bool {
        self.values("label").iter().all(|wanted| match wanted.split_once('=') {
            Some((key, value)) => labels.get(key).is_some_and(|own| own == value),
            None => labels.contains_key(wanted),
        })
    }

    /// The labels that the node can look for.
    pub(crate) fn label_pairs(&self) -> StringMap {
        let pairs = self.values("label").iter().filter_map(|label| label.split_once('='));
        pairs.map(|(key, value)| (key.into(), value.into())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_shapes_mean_the_same() {
        let parse =
            |text: &str| Filters::parse(&Params(vec![("filters".into(), text.into())]), &["name"]);
        let labels: StringMap = [("a".into(), "1".into()), ("b".into(), "2".into())].into();
        for text in [
            r#"{"label":["a=1","b"],"name":["^x"]}"#,
            r#"{"label":{"a=1":true,"b":true},"name":{"^x":true}}"#,
        ] {
            let filters = parse(text).unwrap();
            assert!(
                filters.allows_labels(&labels) && !filters.allows_labels(&filters.label_pairs())
            );
            assert!(filters.allows_name("xy") && !filters.allows_name("yx"));
        }
        assert_eq!(
            parse(r#"{"size":["1"]}"#).err().unwrap().message,
            "Coppice does not support the filter 'size' here"
        );
    }
}
