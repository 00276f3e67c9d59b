//! Whether clients are using a VM, so that it is not hibernated under them.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::Instant;

use super::{Body, Link};

pub(crate) struct Usage {
    open: usize,
    asked: Instant,
    ended: Instant,
    is_closed: bool,
}

impl Default for Usage {
    fn default() -> Self {
        Self { open: 0, asked: Instant::now(), ended: Instant::now(), is_closed: false }
    }
}

/// A client's request or stream. Its VM stays awake for as long as this lives.
pub struct Visit(Arc<Link>);

impl Visit {
    /// Makes the visit last until `body` has been read or dropped.
    pub fn during(self, body: Incoming) -> Body {
        let keep = move |error: hyper::Error| {
            let _visit = &self;
            error.into()
        };
        body.map_err(keep).boxed_unsync()
    }
}

impl Deref for Visit {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.0
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let mut usage = self.0.usage.lock();
        (usage.open, usage.ended) = (usage.open - 1, Instant::now());
    }
}

/// No visit begins for as long as this lives.
pub struct Closed<'a>(&'a Link);

impl Drop for Closed<'_> {
    fn drop(&mut self) {
        self.0.usage.lock().is_closed = false;
    }
}

impl Link {
    /// `None` if its VM is about to end, or has.
    pub fn visit(self: &Arc<Self>) -> Option<Visit> {
        let mut usage = self.usage.lock();
        (!usage.is_closed && !self.has_ended()).then(|| {
            (usage.open, usage.asked) = (usage.open + 1, Instant::now());
            Visit(self.clone())
        })
    }

    /// When the latest visit began.
    pub fn last_asked(&self) -> Instant {
        self.usage.lock().asked
    }

    /// `None` during a visit.
    pub fn unused_for(&self) -> Option<Duration> {
        let usage = self.usage.lock();
        (usage.open == 0).then(|| usage.ended.elapsed())
    }

    pub fn close_if_unused(&self, time: Duration) -> Option<Closed<'_>> {
        let mut usage = self.usage.lock();
        usage.is_closed = usage.open == 0 && usage.ended.elapsed() >= time;
        usage.is_closed.then(|| Closed(self))
    }
}
