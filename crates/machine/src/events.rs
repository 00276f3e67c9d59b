//! Reads what a guest's envd reports. All of it is untrusted, and bounded.

use std::sync::Arc;
use std::time::Duration;

use coppice_protocol::control::{self, Event};
use futures_util::{StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

use crate::guest;
use crate::link::Link;

const MAX_LINE: usize = 16 << 10;
/// A guest that reports without pause gets only so much of the node's time.
const BURST: usize = 256;
const REST: Duration = Duration::from_millis(50);

pub trait Observer: Send + Sync {
    fn report(&self, event: Event);
    /// The egress policy has refused a connection or a name.
    fn refused(&self, target: String);
}

/// Reads `stream`, or asks for one if the VM was adopted.
pub(crate) async fn follow(
    observer: Arc<dyn Observer>,
    link: Arc<Link>,
    stream: Option<Incoming>,
) -> Option<()> {
    let stream = match stream {
        Some(stream) => stream,
        None => link.control(guest::get(control::EVENTS_ROUTE, "").ok()?).await.ok()?.into_body(),
    };
    let bytes = StreamReader::new(stream.into_data_stream().map_err(std::io::Error::other));
    let mut lines =
        FramedRead::with_capacity(bytes, LinesCodec::new_with_max_length(MAX_LINE), 512);
    loop {
        for _ in 0..BURST {
            // A newer envd may report what this node does not know.
            if let Ok(reported) = serde_json::from_str(&lines.next().await?.ok()?) {
                observer.report(reported);
            }
        }
        tokio::time::sleep(REST).await;
    }
}
