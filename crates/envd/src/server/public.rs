//! The routes of clients: who may call them, and where each leads.

use std::convert::Infallible;
use std::rc::Rc;

use coppice_protocol::container;
use coppice_protocol::envd::connect::{STREAM_TYPE, UNARY_TYPE};
use coppice_protocol::envd::files::{COMPOSE_ROUTE, Operation, Query, ROUTE as FILES_ROUTE};
use coppice_protocol::envd::{TOKEN_HEADER, filesystem, process};
use hyper::header::{self, HeaderValue};
use hyper::service::service_fn;
use hyper::{HeaderMap, Method};
use hyper_util::rt::TokioIo;
use subtle::ConstantTimeEq;

use super::Daemon;
use super::http::{self, Failure, Request, Response};
use super::link::{Link, Socket};
use super::rpc::{self, Call, Messages};
use crate::files;
use crate::identity::Identity;

pub(super) async fn serve(daemon: Rc<Daemon>, socket: Socket) {
    let (daemon, link) = (&daemon, &socket.link());
    let service = service_fn(|request: Request| async move {
        let cross_origin = request.headers().contains_key(header::ORIGIN);
        let mut response = route(daemon, link, request).await.unwrap_or_else(Failure::response);
        if cross_origin {
            for name in [header::ACCESS_CONTROL_ALLOW_ORIGIN, header::ACCESS_CONTROL_EXPOSE_HEADERS]
            {
                response.headers_mut().insert(name, HeaderValue::from_static("*"));
            }
        }
        Ok::<_, Infallible>(response)
    });
    // An error here is the client's, and ends only its connection.
    let _ = super::http1().serve_connection(TokioIo::new(socket), service).await;
}

async fn route(daemon: &Daemon, link: &Rc<Link>, request: Request) -> Result<Response, Failure> {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let identity = || {
        let identity = daemon.identity.borrow().clone();
        identity.ok_or_else(|| Failure::new(401, "the sandbox has no access token yet"))
    };
    let authorized = || {
        let identity = identity()?;
        check_token(request.headers(), &identity.token).map(|()| identity)
    };
    match (method, uri.path()) {
        (Method::POST, path) if path.starts_with(process::SERVICE) => {
            call(daemon, link, &*authorized()?, request).await
        }
        (Method::POST, path) if path.starts_with(filesystem::SERVICE) => {
            call(daemon, link, &*authorized()?, request).await
        }
        (_, path) if let Some(route) = path.strip_prefix(container::ROUTE) => {
            daemon.container.serve(&*authorized()?, route, request).await
        }
        (Method::GET | Method::HEAD, "/health") => Ok(http::empty(204)),
        (Method::GET, "/envs") => Ok(http::json(200, &authorized()?.variables())),
        (Method::GET, "/metrics") => {
            authorized()?;
            let failed = |error| Failure::new(500, format!("cannot read the metrics: {error}"));
            Ok(http::json(200, &daemon.journal.meter.read().map_err(failed)?))
        }
        (Method::POST, COMPOSE_ROUTE) => {
            let identity = authorized()?;
            files::upload::compose(&identity, http::read_json(request.into_body()).await?).await
        }
        (method @ (Method::GET | Method::HEAD | Method::POST), FILES_ROUTE) => {
            let identity = identity()?;
            let query: Query = http::query(&uri)?;
            let operation = if method == Method::POST { Operation::Write } else { Operation::Read };
            check_file_access(request.headers(), &query, operation, &identity.token)?;
            let caller = identity.caller(&query.username);
            match operation {
                Operation::Write => {
                    let written = files::upload::upload(caller, query.path, request).await;
                    written.inspect_err(|_| daemon.journal.check_disk())
                }
                Operation::Read => {
                    files::download::download(caller?.resolve(&query.path)?, request.headers())
                        .await
                }
            }
        }
        (Method::OPTIONS, _) => Ok(preflight(request.headers())),
        (method, path) => Err(Failure::new(404, format!("no route {method} {path}"))),
    }
}

async fn call(
    daemon: &Daemon,
    link: &Rc<Link>,
    identity: &Identity,
    request: Request,
) -> Result<Response, Failure> {
    let (head, body) = request.into_parts();
    let is_process = head.uri.path().starts_with(process::SERVICE);
    let method = head.uri.path().splitn(3, '/').last().unwrap_or_default();
    let call = Call::new(&head.headers);
    match http::media_type(&head.headers).as_str() {
        UNARY_TYPE => Ok(rpc::unary(match call {
            Ok(call) if is_process => daemon.commands.unary(method, call, body).await,
            Ok(call) => files::service::unary(&daemon.watchers, identity, method, call, body).await,
            Err(error) => Err(error),
        })),
        STREAM_TYPE => Ok(rpc::streaming(match (call, Messages::new(body)) {
            (Ok(call), messages) if is_process => {
                daemon.commands.streaming(identity, link, method, call, messages).await
            }
            (Ok(call), messages) => {
                files::service::streaming(identity, method, call, messages).await
            }
            (Err(error), _) => Err(error),
        })),
        other => Err(Failure::new(415, format!("unsupported content type {other:?}: use JSON"))),
    }
}

fn check_token(headers: &HeaderMap, token: &str) -> Result<(), Failure> {
    match headers.get(TOKEN_HEADER) {
        Some(given) if given.as_bytes().ct_eq(token.as_bytes()).into() => Ok(()),
        _ => Err(Failure::new(401, "the access token is missing or wrong")),
    }
}

/// A signature will do in place of the token, but not beside a wrong one.
fn check_file_access(
    headers: &HeaderMap,
    query: &Query,
    operation: Operation,
    token: &str,
) -> Result<(), Failure> {
    let Some(given) = query.signature.as_ref().filter(|_| !headers.contains_key(TOKEN_HEADER))
    else {
        return check_token(headers, token);
    };
    if given.as_bytes().ct_ne(query.sign(operation, token).as_bytes()).into() {
        return Err(Failure::new(401, "invalid signature"));
    }
    if query.signature_expiration.is_some_and(|end| end < jiff::Timestamp::now().as_second()) {
        return Err(Failure::new(401, "signature is already expired"));
    }
    Ok(())
}

fn preflight(request: &HeaderMap) -> Response {
    let mut response = http::empty(204);
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("7200"));
    // A wildcard would not cover `Authorization`.
    if let Some(wanted) = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, wanted.clone());
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signed(expiration: Option<i64>) -> Query {
        let query =
            Query { path: "a".into(), signature_expiration: expiration, ..Query::default() };
        Query { signature: Some(query.sign(Operation::Read, "token")), ..query }
    }

    fn allows(header: Option<&'static str>, query: &Query, operation: Operation) -> bool {
        let header = header.map(|value| (TOKEN_HEADER.parse().unwrap(), value.parse().unwrap()));
        check_file_access(&HeaderMap::from_iter(header), query, operation, "token").is_ok()
    }

    #[test]
    fn a_signature_covers_one_path_one_operation_and_its_time() {
        assert!(allows(None, &signed(None), Operation::Read));
        assert!(allows(None, &signed(Some(i64::MAX)), Operation::Read));
        assert!(!allows(None, &signed(Some(1)), Operation::Read));
        assert!(!allows(None, &signed(None), Operation::Write));
        assert!(!allows(None, &Query { path: "b".into(), ..signed(None) }, Operation::Read));
    }

    #[test]
    fn a_header_decides_alone() {
        assert!(allows(Some("token"), &Query::default(), Operation::Write));
        assert!(!allows(Some("wrong"), &signed(None), Operation::Read));
        assert!(!allows(None, &Query::default(), Operation::Read));
    }
}
