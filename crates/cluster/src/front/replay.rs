//! A request's body that can be sent again, to another node, for as long as little has been read.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use coppice_machine::Body;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, SizeHint};
use parking_lot::Mutex;

/// More than two sockets' buffers take from a sender whom nobody reads.
const KEPT: usize = 16 << 20;

pub(crate) struct Replay(Arc<Mutex<Shared>>);

struct Shared {
    source: Body,
    size: SizeHint,
    /// All that has been read, unless that is too much, or of no more use.
    kept: Option<Vec<Bytes>>,
    read: usize,
    has_ended: bool,
    /// Only the latest try may read.
    tries: u32,
}

struct Try {
    shared: Arc<Mutex<Shared>>,
    number: u32,
    position: usize,
}

impl Replay {
    pub(crate) fn new(source: Body) -> Self {
        let (size, has_ended, kept) = (source.size_hint(), source.is_end_stream(), Some(vec![]));
        Self(Arc::new(Shared { source, size, kept, read: 0, has_ended, tries: 0 }.into()))
    }

    /// The body from its start.
    pub(crate) fn again(&self) -> Option<Body> {
        let mut shared = self.0.lock();
        shared.kept.as_ref()?;
        shared.tries += 1;
        Some(Try { shared: self.0.clone(), number: shared.tries, position: 0 }.boxed_unsync())
    }
}

impl hyper::body::Body for Try {
    type Data = Bytes;
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let Self { shared, number, position } = self.get_mut();
        let is_last = Arc::strong_count(shared) == 1;
        let shared = &mut *shared.lock();
        if shared.tries != *number {
            return Poll::Ready(Some(Err("the request went to another node".into())));
        }
        *position += 1;
        if let Some(data) = shared.kept.as_ref().and_then(|kept| kept.get(*position - 1)) {
            return Poll::Ready(Some(Ok(Frame::data(data.clone()))));
        }
        *position -= 1;
        if shared.has_ended {
            return Poll::Ready(None);
        }
        let frame = ready!(Pin::new(&mut shared.source).poll_frame(cx));
        shared.has_ended = frame.is_none();
        let data = frame.as_ref().map(|frame| frame.as_ref().ok().and_then(Frame::data_ref));
        shared.read += data.flatten().map_or(0, Bytes::len);
        match (data, &mut shared.kept) {
            (None, _) => {}
            (Some(Some(data)), Some(kept)) if shared.read <= KEPT && !is_last => {
                // A slice would keep all of the connection's buffer.
                kept.push(Bytes::copy_from_slice(data));
                *position += 1;
            }
            (_, kept) => *kept = None,
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let shared = self.shared.lock();
        shared.has_ended && shared.read == 0
    }

    fn size_hint(&self) -> SizeHint {
        self.shared.lock().size
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;
    use http_body_util::StreamBody;

    use super::*;

    fn of(pieces: Vec<Vec<u8>>) -> Replay {
        let frames = pieces.into_iter().map(|piece| Ok(Frame::data(piece.into())));
        Replay::new(StreamBody::new(stream::iter(frames)).boxed_unsync())
    }

    #[tokio::test]
    async fn a_later_try_gets_it_whole_and_an_earlier_one_no_more() {
        let replay = of(["a", "b", "c"].map(Into::into).into());
        let mut first = replay.again().unwrap();
        first.frame().await.unwrap().unwrap();
        let second = replay.again().unwrap();
        first.frame().await.unwrap().unwrap_err();
        assert_eq!(second.collect().await.unwrap().to_bytes(), "abc");
        assert_eq!(replay.again().unwrap().collect().await.unwrap().to_bytes(), "abc");
    }

    #[tokio::test]
    async fn a_large_one_passes_once() {
        let replay = of(vec![vec![1; KEPT / 2]; 3]);
        assert_eq!(replay.again().unwrap().collect().await.unwrap().to_bytes().len(), KEPT / 2 * 3);
        assert!(replay.again().is_none());
    }
}
