//! What a sandbox's metadata asks of the egress gateway, and how far the sandbox has come with it.

use std::collections::BTreeMap;
use std::sync::Arc;

use coppice_net::{canonical, is_host_name};
use coppice_protocol::api::StringMap;
use coppice_protocol::egress::Rules;
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::{Error, Result};

/// The catalog's setting that has the gateway's CA.
pub const AUTHORITY_SETTING: &str = "egress-ca";

pub const RECORD: &str = "coppice.record";
pub const REPLAY: &str = "coppice.replay";
pub const AS_OF: &str = "coppice.as-of";
pub const LIVE: &str = "coppice.live";
pub const RULES: &str = "coppice.rules";
/// As the value of any of those, it is the same as leaving that out.
pub const OFF: &str = "off";
pub const LABELS: [&str; 5] = [RECORD, REPLAY, AS_OF, LIVE, RULES];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    pub record: Option<String>,
    pub replay: Option<String>,
    pub as_of: Option<Timestamp>,
    /// The hosts that those three leave alone: names, `*.domain`s and addresses.
    pub live: Vec<String>,
    /// They only allow and deny, and an update of the network leaves them.
    pub rules: Rules,
}

impl Traffic {
    pub fn from_labels(metadata: &StringMap) -> Result<Self> {
        crate::labels::check_spelling(metadata)?;
        let given = |key| metadata.get(key).map(|it| it.trim()).filter(|it| *it != OFF);
        let name = |key| given(key).map(|it| check_name(it).map(str::to_owned)).transpose();
        let hosts = given(LIVE).into_iter().flat_map(|list| list.split(',')).map(str::trim);
        let rules = given(RULES).map(serde_json::from_str).transpose().map_err(|error| {
            Error::Invalid(format!("{RULES} is a JSON object like network.rules: {error}"))
        })?;
        let traffic = Self {
            record: name(RECORD)?,
            replay: name(REPLAY)?,
            as_of: given(AS_OF).map(parse_date).transpose()?,
            live: hosts.filter(|it| !it.is_empty()).map(parse_host).collect::<Result<_>>()?,
            rules: rules.unwrap_or_default(),
        };
        match traffic.record.is_some() && traffic.replay.is_some() {
            true => Err(Error::Invalid(format!("give {RECORD} or {REPLAY}, and not both"))),
            false => Ok(traffic),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.recording().is_none()
            && self.as_of.is_none()
            && self.live.is_empty()
            && self.rules.is_empty()
    }

    pub fn recording(&self) -> Option<&str> {
        self.record.as_deref().or(self.replay.as_deref())
    }
}

pub fn check_name(name: &str) -> Result<&str> {
    let is_plain = name.bytes().all(|it| it.is_ascii_alphanumeric() || b"._-".contains(&it));
    if is_plain && name.len() <= 128 && name.starts_with(char::is_alphanumeric) && name != OFF {
        return Ok(name);
    }
    Err(Error::Invalid(format!(
        "`{name:.130}` cannot name a recording: a name has 1 to 128 letters, digits, `.`, `_` and \
         `-`, begins with a letter or digit, and is not `off`"
    )))
}

/// A day lasts to its end, in UTC.
fn parse_date(text: &str) -> Result<Timestamp> {
    let end_of_day = || {
        let day = text.parse::<Date>().ok().filter(|_| text.len() <= 10)?;
        TimeZone::UTC.to_timestamp(day.at(23, 59, 59, 999_999_999)).ok()
    };
    text.parse().ok().or_else(end_of_day).ok_or_else(|| {
        Error::Invalid(format!(
            "{AS_OF} is a day such as 2024-03-01, or a time with its zone such as \
             2024-03-01T12:00:00Z, and not `{text:.64}`"
        ))
    })
}

fn parse_host(text: &str) -> Result<String> {
    let host = canonical(text);
    let is_name = is_host_name(host.strip_prefix("*.").unwrap_or(&host));
    match is_name || host.parse::<std::net::Ipv4Addr>().is_ok() {
        true => Ok(host),
        false => Err(Error::Invalid(format!(
            "{LIVE} has `{text:.100}`, but takes names, *.domains and IPv4 addresses, without ports"
        ))),
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    /// How often it has been replayed each request that has several answers, by a digest.
    pub replayed: BTreeMap<String, u32>,
    /// How many requests its record lists.
    pub listed: u32,
    /// How much it has had stored, in recordings and in the cache of packages.
    pub stored_bytes: u64,
}

/// The gateway counts in it, and it is saved whenever the sandbox's record is. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Tally(Arc<Mutex<Counts>>);

impl Tally {
    pub fn lock(&self) -> MutexGuard<'_, Counts> {
        self.0.lock()
    }

    pub fn is_empty(&self) -> bool {
        *self.lock() == Counts::default()
    }

    /// For a fork that replays the same recording, and goes on from the same place in it.
    pub fn fork(&self) -> Self {
        let replayed = self.lock().replayed.clone();
        Self(Arc::new(Counts { replayed, ..Counts::default() }.into()))
    }
}

impl Serialize for Tally {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        self.lock().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Tally {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        Counts::deserialize(deserializer).map(|counts| Self(Arc::new(counts.into())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(pairs: &[(&str, &str)]) -> Result<Traffic> {
        Traffic::from_labels(
            &pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect(),
        )
    }

    #[test]
    fn a_day_lasts_to_its_end_and_a_time_needs_its_zone() {
        let date =
            |text| parse(&[(AS_OF, text)]).ok().map(|it| format!("{:.0}", it.as_of.unwrap()));
        assert_eq!(date(" 2024-03-01\n").unwrap(), "2024-03-01T23:59:59Z");
        assert_eq!(date("2024-03-01 12:00:00+02:00").unwrap(), "2024-03-01T10:00:00Z");
        for text in ["", "2024-03-01T12:00", "03/01/2024", "2024-02-30", "yesterday"] {
            assert_eq!(date(text), None, "{text}");
        }
    }

    #[test]
    fn what_would_leave_the_network_live_by_mistake_is_refused() {
        for pair in [
            ("coppice.asof", "2024-03-01"),
            ("coppice.as_of", "2024-03-01"),
            ("Coppice.Replay", "a"),
            ("coppice.recording", "a"),
            ("coppice.replya", "a"),
            ("coppice.relay", "a"),
            ("coppice_replay", "a"),
            ("copice.record", "a"),
            (RULES, r#"{"a.test": [{"action": "allow", "methods": []}]}"#),
            (REPLAY, ""),
            (RECORD, "a/b"),
            (LIVE, "a.test:443"),
            (RULES, "GET /"),
        ] {
            assert!(matches!(parse(&[pair]), Err(Error::Invalid(_))), "{pair:?}");
        }
        assert!(matches!(parse(&[(RECORD, "a"), (REPLAY, "a")]), Err(Error::Invalid(_))));
        assert!(parse(&[(RECORD, "off"), ("coppice.report", "1")]).unwrap().is_empty());
    }
}
