//! What a recording keeps of one request: its answers, and which of them a replay gives.

use coppice_layers::LayerId;
use coppice_protocol::egress::RecordedAnswer;
use serde::{Deserialize, Serialize};

use crate::content::Stored;

/// Beyond this many, each new answer takes the place of the last.
const MAX_ANSWERS: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) key: String,
    pub(crate) method: String,
    pub(crate) url: String,
    /// In the order in which they were given.
    pub(crate) answers: Vec<Answer>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Answer {
    /// A digest of what a request need not have in common with this one, but had better.
    pub(crate) variant: String,
    /// The sandbox or build that got it, and how many times in a row.
    pub(crate) by: String,
    pub(crate) times: u32,
    #[serde(flatten)]
    pub(crate) stored: Stored,
}

impl Answer {
    /// Whether it tells of the server's moment, and not of the request.
    fn is_transient(&self) -> bool {
        matches!(self.stored.status, 408 | 429 | 500..)
    }

    fn header(&self, name: &str) -> String {
        let values = self.stored.headers.iter().filter(|(own, _)| own == name);
        values.map(|(_, value)| value.to_lowercase()).collect::<Vec<_>>().join(",")
    }

    /// False if its server chose its type by an `Accept` other than this one.
    fn suits(&self, accept: &str) -> bool {
        let (kind, vary) = (self.header("content-type"), self.header("vary"));
        let kind = kind.split(';').next().unwrap_or_default().trim();
        !vary.split(',').any(|it| it.trim() == "accept")
            || accept.is_empty()
            || accept.contains("/*")
            || accept.to_lowercase().contains(kind)
    }
}

impl Entry {
    pub(crate) fn layers(&self) -> Vec<LayerId> {
        self.answers.iter().filter_map(|answer| answer.stored.body.layer()).collect()
    }

    /// Says whether that changed it. Only whoever got a variant's first answer adds to those, so
    /// recording again changes nothing that a replay has given, except for a server's failure.
    pub(crate) fn add(&mut self, new: Answer) -> bool {
        let is_full = self.answers.len() >= MAX_ANSWERS;
        match self.answers.iter_mut().rfind(|known| known.variant == new.variant) {
            None if is_full => return false,
            None => self.answers.push(new),
            Some(last) if last.is_transient() && !new.is_transient() => *last = new,
            Some(last) if last.by != new.by || new.is_transient() => return false,
            Some(last)
                if (last.stored.status, last.stored.body, last.header("location"))
                    == (new.stored.status, new.stored.body, new.header("location")) =>
            {
                last.times = last.times.saturating_add(1);
            }
            Some(last) if is_full => *last = new,
            Some(_) => self.answers.push(new),
        }
        true
    }

    /// The answers that a request gets, one after another. They are those of its own variant, or
    /// else of the first that suits it.
    pub(crate) fn sequence(&self, variant: &str, accept: &str) -> Vec<&Answer> {
        let own = self.answers.iter().find(|it| it.variant == variant);
        let others =
            || self.answers.iter().filter(|it| it.suits(accept)).min_by_key(|it| it.is_transient());
        let Some(first) = own.or_else(others) else { return Vec::new() };
        self.answers.iter().filter(|it| it.variant == first.variant).collect()
    }

    pub(crate) fn view(&self) -> Vec<RecordedAnswer> {
        let view = |Answer { stored: Stored { status, body, .. }, .. }: &Answer| RecordedAnswer {
            method: self.method.clone(),
            url: self.url.clone(),
            status: *status,
            bytes: body.bytes,
            sha256: hex::encode(body.sha256),
        };
        self.answers.iter().map(view).collect()
    }
}

/// The answer to a request that has been made `before` times. The last one repeats.
pub(crate) fn nth<'a>(sequence: &[&'a Answer], before: u32) -> Option<&'a Answer> {
    let mut given = 0u32;
    let found = sequence.iter().find(|answer| {
        given = given.saturating_add(answer.times);
        before < given
    });
    found.or(sequence.last()).copied()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::content::Content;

    /// The bodies that five requests get, after these recorders have got these statuses and bodies.
    fn replayed(got: &[(&str, u16, u8)]) -> Vec<u8> {
        let mut entry = Entry {
            key: String::new(),
            method: String::new(),
            url: String::new(),
            answers: Vec::new(),
        };
        for &(by, status, byte) in got {
            let stored = Stored {
                status,
                headers: Vec::new(),
                body: Content { sha256: [byte; 32], bytes: 1 },
            };
            entry.add(Answer { variant: "v".into(), by: by.into(), times: 1, stored });
        }
        let sequence = entry.sequence("another", "");
        (0..5).map(|before| nth(&sequence, before).unwrap().stored.body.sha256[0]).collect()
    }

    #[test]
    fn answers_come_in_their_order_and_the_last_repeats() {
        assert_eq!(
            replayed(&[("a", 200, 1), ("a", 200, 1), ("a", 200, 2), ("a", 404, 3)]),
            [1, 1, 2, 3, 3]
        );
    }

    #[test]
    fn another_recorder_mends_only_a_failure() {
        assert_eq!(replayed(&[("a", 200, 1), ("b", 200, 2), ("a", 503, 3)]), [1; 5]);
        assert_eq!(replayed(&[("a", 503, 1), ("b", 200, 2), ("a", 200, 3)]), [2; 5]);
    }
}
