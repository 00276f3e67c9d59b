//! A stream of envd's on its way to a client. If the sandbox is lost meanwhile, the stream ends with
//! an error that says whose fault that was, where it would only have broken off.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use coppice_machine::Body;
use coppice_orchestrator::Transcript;
use coppice_protocol::envd::connect::{Code, Error, encode_end};
use hyper::body::Frame;

const HEADER: usize = 5;

/// Tells where one of the stream's messages ends, without reading it.
#[derive(Default)]
struct Framing {
    header: Vec<u8>,
    /// Of the message whose header has passed.
    left: usize,
}

impl Framing {
    fn pass(&mut self, mut bytes: &[u8]) {
        while let [first, rest @ ..] = bytes {
            if self.left > 0 {
                let count = self.left.min(bytes.len());
                (self.left, bytes) = (self.left - count, &bytes[count..]);
                continue;
            }
            self.header.push(*first);
            bytes = rest;
            if let Ok([_, length @ ..]) = <[u8; HEADER]>::try_from(&self.header[..]) {
                self.left = u32::from_be_bytes(length) as usize;
                self.header.clear();
            }
        }
    }

    fn is_between_messages(&self) -> bool {
        self.left == 0 && self.header.is_empty()
    }
}

pub(crate) struct RpcStream<F> {
    /// Absent after its last message.
    body: Option<Body>,
    framing: Framing,
    transcript: Option<Transcript>,
    /// Why the sandbox was lost, if it was.
    loss: F,
}

impl<F> RpcStream<F> {
    pub(crate) fn new(body: Body, transcript: Option<Transcript>, loss: F) -> Self {
        Self { body: Some(body), framing: Framing::default(), transcript, loss }
    }
}

impl<F: Fn() -> Option<String> + Unpin> hyper::body::Body for RpcStream<F> {
    type Data = Bytes;
    type Error = axum::BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let Self { body, framing, transcript, loss } = &mut *self;
        let Some(open) = body else { return Poll::Ready(None) };
        Poll::Ready(match ready!(Pin::new(open).poll_frame(cx)) {
            Some(Ok(frame)) => {
                if let Some(bytes) = frame.data_ref() {
                    framing.pass(bytes);
                    transcript.iter_mut().for_each(|it| it.push(bytes));
                }
                Some(Ok(frame))
            }
            Some(Err(_))
                if framing.is_between_messages()
                    && let Some(why) = loss() =>
            {
                *body = None;
                Some(Ok(Frame::data(encode_end(Some(Error::new(Code::Unavailable, why))))))
            }
            other => other,
        })
    }
}

#[cfg(test)]
mod tests {
    use coppice_protocol::envd::connect::encode;

    use super::*;

    #[test]
    fn the_ends_of_messages_are_found_however_they_arrive() {
        let (first, second) = (encode(&"a".repeat(300)), encode(&1));
        let bytes = [&first[..], &second].concat();
        for cut in 0..=bytes.len() {
            let mut framing = Framing::default();
            framing.pass(&bytes[..cut]);
            assert_eq!(framing.is_between_messages(), [0, first.len(), bytes.len()].contains(&cut));
            framing.pass(&bytes[cut..]);
            assert!(framing.is_between_messages());
        }
    }
}
