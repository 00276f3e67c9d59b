//! When two requests are the same.
//!
//! They are if their methods, URLs and bodies mean the same. Headers, credentials and the order of
//! parameters do not count. Keys are stored, so what goes into one must not change.

use std::io::Read;

use coppice_model::ids::digest;
use hyper::{Method, header};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::credentials::{is_parameter, meaningful, pseudonymise};
use crate::message::{Head, text};

/// A longer body is matched byte for byte.
const MAX_CANONICAL: usize = 256 << 10;
/// What git says of itself, and of how it would like to be answered.
const GIT_INCIDENTAL: [&str; 6] =
    ["agent=", "session-id=", "no-progress", "thin-pack", "ofs-delta", "promisor-remote="];

/// A request's body, as it passes.
#[derive(Clone, Default)]
pub(crate) struct Fingerprint {
    hasher: Sha256,
    /// All of it, unless that is more than [`MAX_CANONICAL`].
    start: Vec<u8>,
}

impl Fingerprint {
    pub(crate) fn update(&mut self, chunk: &[u8]) {
        self.hasher.update(chunk);
        let room = (MAX_CANONICAL + 1).saturating_sub(self.start.len());
        self.start.extend(&chunk[..chunk.len().min(room)]);
    }

    pub(crate) fn finish(&self, head: &Head) -> String {
        let (kind, encoding) = (
            text(&head.headers, header::CONTENT_TYPE),
            text(&head.headers, header::CONTENT_ENCODING),
        );
        let canonical = canonical_body(kind, encoding, &self.start);
        canonical.map_or_else(|| hex::encode(self.hasher.clone().finalize()), digest)
    }
}

/// A body without what may differ between two runs of a client. `None` if it is too long for that.
pub fn canonical_body(kind: &str, encoding: &str, body: &[u8]) -> Option<Vec<u8>> {
    let mut plain = Vec::new();
    match encoding {
        _ if body.len() > MAX_CANONICAL => return None,
        "gzip" => drop(
            flate2::read::GzDecoder::new(body)
                .take(4 * MAX_CANONICAL as u64)
                .read_to_end(&mut plain)
                .ok()?,
        ),
        _ => plain.extend(body),
    }
    if plain.len() == 4 * MAX_CANONICAL {
        return None;
    }
    let canonical = match kind.split(';').next().unwrap_or_default().trim() {
        "application/x-git-upload-pack-request" => git_words(&plain).map(|words| json!(words)),
        "multipart/form-data" => kind
            .split_once("boundary=")
            .map(|(_, it)| it.trim_matches('"'))
            .filter(|it| !it.is_empty())
            .map(|it| {
                let ends = memchr::memmem::find_iter(&plain, it).chain([plain.len()]);
                let mut start = 0;
                let mut part =
                    |end| digest(&plain[std::mem::replace(&mut start, end + it.len())..end]);
                json!(ends.map(&mut part).collect::<Vec<_>>())
            }),
        // curl labels any data as a form, JSON too.
        _ if let Ok(mut value @ (Value::Object(_) | Value::Array(_))) =
            serde_json::from_slice(&plain) =>
        {
            value
                .as_object_mut()
                .into_iter()
                .for_each(|it| it.retain(|name, _| !is_parameter(name)));
            value.sort_all_objects();
            Some(value)
        }
        "application/x-www-form-urlencoded" if !plain.is_empty() && plain.is_ascii() => {
            Some(json!(meaningful(&plain)))
        }
        _ => None,
    };
    Some(canonical.map_or(plain, |value| value.to_string().into()))
}

/// The lines of git's request, sorted. The capabilities that follow a first `want` count as lines.
fn git_words(mut rest: &[u8]) -> Option<Vec<&str>> {
    let mut lines = Vec::new();
    while let Some((length, after)) = rest.split_at_checked(4) {
        let length = usize::from_str_radix(str::from_utf8(length).ok()?, 16).ok()?;
        let line;
        (line, rest) = after.split_at_checked(length.saturating_sub(4))?;
        let line = str::from_utf8(line).ok()?.trim_end();
        let end =
            line.strip_prefix("want ").and_then(|it| it.find(' ')).map_or(line.len(), |at| at + 5);
        lines.extend([&line[..end]].into_iter().chain(line[end..].split(' ')));
    }
    lines.retain(|line| !line.is_empty() && !GIT_INCIDENTAL.iter().any(|it| line.starts_with(it)));
    lines.sort_unstable();
    lines.dedup();
    rest.is_empty().then_some(lines)
}

/// `range` is the `Range` header, for an answer that is only that part.
pub(crate) fn key(head: &Head, method: &Method, body: &str, range: &str) -> String {
    let (uri, query) = (&head.uri, meaningful(head.uri.query().unwrap_or_default().as_bytes()));
    let place = (uri.scheme_str(), uri.authority().map(|it| it.as_str()));
    let path = hex::encode(percent_encoding::percent_decode_str(uri.path()).collect::<Vec<_>>());
    format!("{:.32}", digest(json!([method.as_str(), place, path, query, body, range]).to_string()))
}

/// What may make a server choose another answer. It is too short to show a credential.
pub(crate) fn variant(head: &Head) -> String {
    let headers =
        ["accept", "accept-language", "git-protocol"].map(|name| text(&head.headers, name));
    let query = pseudonymise(&format!("?{}", head.uri.query().unwrap_or_default()));
    let mut query: Vec<_> = query[1..].split('&').collect();
    query.sort_unstable();
    format!("{:.6}", digest(json!([headers, query]).to_string()))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn packets(lines: &[&str]) -> Vec<u8> {
        let packet = |line: &&str| format!("{:04x}{line}\n", line.len() + 5);
        (lines.iter().map(packet).collect::<String>() + "0000").into()
    }

    #[test]
    fn git_asks_the_same_in_any_order_version_and_encoding() {
        let canonical = |encoding, body: &[u8]| {
            canonical_body("application/x-git-upload-pack-request", encoding, body).unwrap()
        };
        let first = canonical("", &packets(&["want a thin-pack agent=git/2.39", "want b", "done"]));
        let mut zipped = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        zipped.write_all(&packets(&["want b agent=git/2.47", "want a", "done"])).unwrap();
        assert_eq!(canonical("gzip", &zipped.finish().unwrap()), first);
        assert_ne!(canonical("", &packets(&["want a", "want b", "deepen 1", "done"])), first);
    }

    #[test]
    fn forms_and_json_match_by_their_meaning() {
        let same = |(a, b): (&str, &str), (c, d): (&str, &str)| {
            canonical_body(a, "", b.as_bytes()) == canonical_body(c, "", d.as_bytes())
        };
        let form = "application/x-www-form-urlencoded";
        assert!(same(("", r#"{"a": 1, "b": [2]}"#), (form, r#"{"b":[2],"a":1,"api_key":"k"}"#)));
        assert!(same((form, "a=1&password=x&b=2"), (form, "b=2&a=1")));
        assert!(!same((form, "a=1"), (form, "a=2")));
        let multipart = |mark| {
            (
                format!("multipart/form-data; boundary={mark}"),
                format!("--{mark}\r\nx\r\n--{mark}--"),
            )
        };
        let ((a, b), (c, d)) = (multipart("one"), multipart("other"));
        assert!(same((&a, &b), (&c, &d)));
    }

    #[test]
    fn a_stored_key_stays_what_it_was() {
        let uri = "https://a.test:8443/%40b?y=2&token=t&x=1".parse().unwrap();
        let head = Head { method: Method::GET, uri, headers: Default::default() };
        let body = Fingerprint::default().finish(&head);
        assert_eq!(
            [key(&head, &head.method, &body, ""), variant(&head)],
            ["56ebf2ec6c1ef87a79267b299a96b929", "12608b"]
        );
    }
}
