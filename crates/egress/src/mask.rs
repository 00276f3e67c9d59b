//! Overwrites secrets in what a server sends, so that one that repeats a request gives none away.

use std::io;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::HeaderMap;
use hyper::body::{Body as _, Frame};
use hyper::header::HeaderValue;
use memchr::memmem;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::message::{Body, Response};

/// A shorter secret would be found in any large download, and so damage it.
const SHORTEST: usize = 6;
/// A chunk that ends in fewer of a secret's first bytes is passed on whole. Its peer may be waiting
/// for it, and would so often wait for ever.
const HELD_FROM: usize = 4;
const IN_URLS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Default)]
pub struct Mask {
    secrets: Vec<Vec<u8>>,
    /// The end of the stream so far, as it came, as far as a secret could have begun in it.
    tail: Vec<u8>,
    /// What of that has not been passed on, with its masks.
    held: Vec<u8>,
}

impl Mask {
    /// Finds each also as JSON and URLs spell it.
    pub fn new(secrets: &[String]) -> Self {
        let spellings = secrets.iter().filter(|it| it.len() >= SHORTEST).flat_map(|secret| {
            let json = serde_json::json!(secret).to_string();
            let json = &json[1..json.len() - 1];
            let in_url = utf8_percent_encode(secret, IN_URLS).to_string();
            [secret.clone(), json.into(), json.replace('/', "\\/"), in_url].map(String::into_bytes)
        });
        let mut secrets: Vec<_> = spellings.collect();
        secrets.sort();
        secrets.dedup();
        Self { secrets, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.secrets.is_empty()
    }

    /// `masked` is the end of `raw`.
    fn overwrite(&self, raw: &[u8], masked: &mut [u8]) {
        let passed = raw.len() - masked.len();
        for secret in &self.secrets {
            let (finder, mut from, mut done) = (memmem::Finder::new(secret), 0, passed);
            // Two may overlap.
            while let Some(found) = finder.find(&raw[from..]) {
                let (start, end) = (from + found, from + found + secret.len());
                if end > done {
                    masked[start.max(done) - passed..end - passed].fill(b'*');
                }
                (from, done) = (start + 1, done.max(end));
            }
        }
    }

    /// What can be passed on now. The stream keeps its length.
    pub fn push(&mut self, chunk: &[u8]) -> Vec<u8> {
        let (raw, mut masked) = ([&self.tail, chunk].concat(), [&self.held, chunk].concat());
        self.overwrite(&raw, &mut masked);
        let begun =
            |secret: &Vec<u8>| (1..secret.len()).rev().find(|&n| raw.ends_with(&secret[..n]));
        let begun = self.secrets.iter().filter_map(begun).max().unwrap_or(0);
        self.tail = raw[raw.len() - begun..].to_vec();
        let held = if begun >= HELD_FROM { begun.min(masked.len()) } else { 0 };
        self.held = masked.split_off(masked.len() - held);
        masked
    }

    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }

    fn headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            let mut masked = value.as_bytes().to_vec();
            self.overwrite(value.as_bytes(), &mut masked);
            *value = HeaderValue::from_bytes(&masked).unwrap_or(HeaderValue::from_static(""));
        }
    }

    pub(crate) fn apply(self, mut response: Response) -> Response {
        if self.is_empty() {
            return response;
        }
        self.headers(response.headers_mut());
        response.map(|body| if body.is_end_stream() { body } else { self.body(body) })
    }

    fn body(mut self, body: Body) -> Body {
        let frames = BodyStream::new(body).map(Some).chain(stream::iter([None]));
        let masked = frames.flat_map(move |frame| {
            let (data, last) = match frame.map(|it| it.map(Frame::into_data)) {
                Some(Ok(Ok(data))) => (self.push(&data), None),
                Some(Ok(Err(mut trailers))) => {
                    trailers.trailers_mut().into_iter().for_each(|it| self.headers(it));
                    (self.finish(), Some(Ok(trailers)))
                }
                Some(Err(error)) => (Vec::new(), Some(io::Result::Err(error))),
                None => (self.finish(), None),
            };
            let data = (!data.is_empty()).then(|| Ok(Frame::data(Bytes::from(data))));
            stream::iter(data.into_iter().chain(last))
        });
        BodyExt::boxed_unsync(StreamBody::new(masked))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_secret_is_found_in_each_spelling_and_a_short_end_does_not_wait() {
        let mut mask = Mask::new(&["s3/cr\"et".into(), "abc".into()]);
        let masked = mask.push(br#"abc s3/cr"et s3/cr\"et s3%2Fcr%22et s3/"#);
        assert_eq!(masked, b"abc ******** ********* ************ s3/");
        assert_eq!(mask.push(b"cr"), b"");
        assert_eq!(mask.push(b"\"et!"), b"*****!");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_split_lets_a_secret_through_or_changes_other_bytes(
            secret in "[ab]{6,8}",
            chunks in prop::collection::vec("[abc]{0,9}|[ab]{0,12}", 0..12),
        ) {
            let (mut mask, text) = (Mask::new(std::slice::from_ref(&secret)), chunks.concat());
            let mut out: Vec<u8> = chunks.iter().flat_map(|it| mask.push(it.as_bytes())).collect();
            out.extend(mask.finish());
            prop_assert_eq!(out.len(), text.len());
            let starts: Vec<_> = (0..text.len()).filter(|&at| text[at..].starts_with(&secret)).collect();
            for (at, (&got, sent)) in out.iter().zip(text.bytes()).enumerate() {
                let within = |skip| starts.iter().any(|it| (it + skip..it + secret.len()).contains(&at));
                prop_assert!(got == b'*' && within(0) || got == sent && !within(HELD_FROM - 1));
            }
        }
    }
}
