//! Reads the rest of a request's body before the gateway refuses the request.
//!
//! In HTTP/2, curl hangs or reports a broken stream if an answer ends before its own body has.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::message::Body;

/// A stream, as in gRPC, may wait for its answer or never end.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);
const LIMIT: Duration = Duration::from_secs(120);

/// The same body, and a future that reads what is left of it, if it has been dropped by then.
pub(crate) fn lend(body: Body) -> (Body, impl Future<Output = ()>) {
    let (back, mut rest) = oneshot::channel::<Body>();
    let drain = async move {
        if let Ok(mut body) = rest.try_recv() {
            let read =
                async { while let Ok(Some(Ok(_))) = timeout(SILENCE_LIMIT, body.frame()).await {} };
            let _ = timeout(LIMIT, read).await;
        }
    };
    (Lent(body, Some(back)).boxed_unsync(), drain)
}

struct Lent(Body, Option<oneshot::Sender<Body>>);

impl hyper::body::Body for Lent {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        Pin::new(&mut self.0).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let _ = self.1.take().map(|back| back.send(std::mem::take(&mut self.0)));
    }
}
