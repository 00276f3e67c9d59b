//! Notes what became of each request, for its sandbox's record.

use std::io;
use std::sync::Arc;

use coppice_protocol::egress::{Exchange, Outcome};
use coppice_protocol::error_chain;
use coppice_protocol::records::Event;
use http_body_util::BodyExt;
use parking_lot::Mutex;

use crate::credentials::redact;
use crate::gateway::Gateway;
use crate::message::{Body, Response, Stop};

/// For each sandbox.
const MAX_LISTED: u32 = 20_000;

/// It is reported when it is dropped, and so also if the guest leaves half way.
pub(crate) struct Evidence {
    gateway: Arc<Gateway>,
    exchange: Mutex<Exchange>,
}

impl Evidence {
    pub(crate) fn new(gateway: &Arc<Gateway>, method: &str, url: &str) -> Self {
        let (method, url) = (format!("{method:.32}"), format!("{:.2000}", redact(url)));
        let exchange =
            Exchange { method, url, status: None, bytes: 0, outcome: Outcome::Live, reason: None };
        Self { gateway: gateway.clone(), exchange: exchange.into() }
    }

    pub(crate) fn tunnel(gateway: &Arc<Gateway>, host: &str, port: u16) -> Self {
        Self::new(gateway, "CONNECT", &format!("tcp://{host}:{port}"))
    }

    pub(crate) fn stop(&self, stop: &Stop) {
        let mut exchange = self.exchange.lock();
        (exchange.outcome, exchange.reason) =
            (stop.outcome(), Some(format!("{:.1000}", stop.reason)));
    }

    /// For a connection that can be told no reason.
    pub(crate) fn fail(&self, stop: &Stop) -> io::Error {
        self.stop(stop);
        io::ErrorKind::ConnectionRefused.into()
    }

    pub(crate) fn answer(self, answer: Result<Response, Stop>) -> Response {
        let response = answer.unwrap_or_else(|stop| {
            self.stop(&stop);
            stop.into_response()
        });
        let mut exchange = self.exchange.lock();
        exchange.status = Some(response.status().as_u16());
        exchange.outcome = response.extensions().get().copied().unwrap_or(exchange.outcome);
        drop(exchange);
        response.map(|body| self.count(body))
    }

    pub(crate) fn count(self, body: Body) -> Body {
        let counting = Arc::new(self);
        let failing = counting.clone();
        let counted = body.map_frame(move |frame| {
            counting.exchange.lock().bytes += frame.data_ref().map_or(0, |data| data.len() as u64);
            frame
        });
        let noted = move |error: io::Error| {
            failing.stop(&Stop::failed(format!("its answer broke off: {}", error_chain(&error))));
            error
        };
        counted.map_err(noted).boxed_unsync()
    }
}

impl Drop for Evidence {
    fn drop(&mut self) {
        let client = &self.gateway.client;
        let listed = {
            let mut counts = client.tally.lock();
            counts.listed = counts.listed.saturating_add(1);
            counts.listed
        };
        if listed <= MAX_LISTED {
            (client.report)(Event::Request(self.exchange.get_mut().clone()));
        } else if listed == MAX_LISTED + 1 {
            (client.report)(Event::Truncated);
        }
    }
}
