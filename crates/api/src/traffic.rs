//! Names, logs, traces and counts the requests that a server answers.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use coppice_model::ids;
use coppice_protocol::watching::REQUEST_ID_HEADER;
use coppice_tasks::time_histogram;
use opentelemetry::trace::TraceContextExt;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Registry, Unit};
use tracing::{Instrument, field};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::server::{Answers, Part};
use crate::stall::{self, STALL_LIMIT};
use crate::target;

const REQUEST_ID: HeaderName = HeaderName::from_static(REQUEST_ID_HEADER);
/// Takes a [`Route`] back to the gateway.
const ROUTE: HeaderName = HeaderName::from_static("x-coppice-route");
const MAX_ID: usize = 128;

pub(crate) struct Traffic {
    requests: Family<[(&'static str, String); 2], Histogram>,
    /// By the first digit of their status.
    proxied: [Counter; 5],
}

/// The pattern of the route that gave an answer. Paths are not logged: some hold a secret.
#[derive(Clone)]
struct Route(String);

pub(crate) async fn mark_route(path: MatchedPath, request: Request, next: Next) -> Response {
    let route = Route(format!("{} {}", request.method(), path.as_str()));
    let mut response = next.run(request).await;
    // A client can make up any number of methods.
    if response.status() != StatusCode::METHOD_NOT_ALLOWED {
        response.extensions_mut().insert(route);
    }
    response
}

impl Traffic {
    pub(crate) fn new() -> Arc<Self> {
        let requests = Family::new_with_constructor(time_histogram as fn() -> Histogram);
        Arc::new(Self { requests, proxied: Default::default() })
    }

    pub(crate) async fn watch(
        self: &Arc<Self>,
        server: &impl Answers,
        request: Request,
    ) -> Response {
        let part = server.part_in(&request);
        if target::named(request.headers()).is_none() {
            return Box::pin(self.watch_control(server, part, request)).await;
        }
        let response = stall::guard(STALL_LIMIT, request, |it| server.answer(it)).await;
        let counter = self.proxied.get(usize::from(response.status().as_u16() / 100 - 1));
        counter.filter(|_| part != Part::Passing).map(Counter::inc);
        response
    }

    async fn watch_control(
        self: &Arc<Self>,
        server: &impl Answers,
        part: Part,
        mut request: Request,
    ) -> Response {
        let given = request.headers().get(REQUEST_ID_HEADER).and_then(|id| id.to_str().ok());
        let is_plain = |id: &&str| {
            (1..=MAX_ID).contains(&id.len()) && id.bytes().all(|it| it.is_ascii_graphic())
        };
        let id = given.filter(is_plain).map_or_else(ids::id, str::to_owned);
        let span = tracing::info_span!(
            "request",
            request = id,
            sandbox = field::Empty,
            otel.kind = "server"
        );
        let mut segments = request.uri().path().split('/').skip_while(|&it| it != "sandboxes");
        if let Some(sandbox) = segments.nth(1).filter(|&it| target::is_id_segment(it)) {
            span.record("sandbox", sandbox);
        }
        join_trace(&span, &mut request);
        let id = HeaderValue::try_from(id).ok();
        request.headers_mut().extend(id.clone().map(|id| (REQUEST_ID, id)));
        request.extensions_mut().insert(self.clone());

        let (is_read, start) = (request.method() == Method::GET, Instant::now());
        let answer = stall::guard(STALL_LIMIT, request, |it| server.answer(it));
        let mut response = answer.instrument(span.clone()).await;
        let (status, time) = (response.status().as_u16(), start.elapsed());
        let route = take_route(&mut response, part);
        // The node that does the work counts and logs it.
        let is_counted = part != Part::Passing;
        let is_notable = (is_counted && route.is_some() && !is_read) || status >= 500;
        let route = route.unwrap_or_else(|| "other".to_owned());
        let ms = (time.as_secs_f64() * 1e4).round() / 10.0;
        span.in_scope(|| match is_notable {
            true => tracing::info!(route, status, ms, "answered"),
            false => tracing::debug!(route, status, ms, "answered"),
        });
        span.context().span().update_name(route.clone());
        if is_counted {
            let labels = [("route", route), ("status", status.to_string())];
            self.requests.get_or_create(&labels).observe(time.as_secs_f64());
        }
        response.headers_mut().extend(id.map(|id| (REQUEST_ID, id)));
        response
    }

    pub(crate) fn register(&self, registry: &mut Registry) {
        let help = "The time until the answer to a request of the API began";
        registry.register_with_unit("request", help, Unit::Seconds, self.requests.clone());
        let proxied = Family::<_, Counter>::default();
        for (class, counter) in ["1xx", "2xx", "3xx", "4xx", "5xx"].into_iter().zip(&self.proxied) {
            proxied.get_or_create(&[("status", class)]).inc_by(counter.get());
        }
        registry.register("proxied_requests", "Requests for sandboxes' ports", proxied);
    }
}

fn take_route(response: &mut Response, part: Part) -> Option<String> {
    // Anywhere else the header could be a guest's.
    let told = response.headers_mut().remove(ROUTE);
    let told = told.filter(|_| matches!(part, Part::Gateway | Part::Passing));
    let route = response.extensions_mut().remove::<Route>().map(|route| route.0);
    let to_tell = route.as_ref().filter(|_| part == Part::Routed).and_then(|it| it.parse().ok());
    response.headers_mut().extend(to_tell.map(|value: HeaderValue| (ROUTE, value)));
    route.or_else(|| Some(told?.to_str().ok()?.to_owned()))
}

/// Makes `span` a part of the client's trace, and the parent of what the next node does.
fn join_trace(span: &tracing::Span, request: &mut Request) {
    opentelemetry::global::get_text_map_propagator(|propagator| {
        let value = |name: &str| Some(request.headers().get(name)?.to_str().ok()?.to_owned());
        let given = propagator.fields().filter_map(|name| Some((name.to_owned(), value(name)?)));
        let mut fields: HashMap<_, _> = given.collect();
        // This fails when nothing is traced.
        let _ = span.set_parent(propagator.extract(&fields));
        propagator.inject_context(&span.context(), &mut fields);
        let passed = HeaderMap::try_from(&fields).unwrap_or_default();
        request.headers_mut().extend::<HeaderMap>(passed);
    });
}
