//! As much of BuildKit's gRPC as buildx needs to build a Dockerfile.
//!
//! buildx opens a session, from which the files are fetched, and sends three calls side by side:
//! `Status` for the progress, `Solve` for the result, and through the gateway the Dockerfile's options.
//! It is told no capability that would have it send a build graph of its own.

mod messages;
mod session;
mod solve;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use futures_util::stream;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::TokioExecutor;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{mpsc, watch};
use tonic::Status;
use tonic::server::Grpc;
use tonic_prost::ProstCodec;

use self::messages::{
    Capability, FrontendRequest, Platform, Pong, Return, SolveRequest, StatusResponse, Text,
    Worker, Workers,
};
use self::session::Session;
use crate::Engine;
use crate::hijack::switched;
use crate::wire::Shared;

const CAPABILITIES: [&str; 5] =
    ["solve.base", "return", "proto.refarray", "gateway.solve.evaluate", "gateway.evaluate"];

type Answer = hyper::Response<tonic::body::Body>;

/// The open sessions, by their IDs.
#[derive(Default)]
pub(crate) struct Builds(watch::Sender<HashMap<String, Session>>);

/// What the calls of one build share. Any of them may come first.
struct Job {
    request: Mutex<Option<FrontendRequest>>,
    /// Set when the client has said all, perhaps to why it has failed.
    returned: watch::Sender<Option<Result<(), String>>>,
    /// `Solve` takes this end of the progress, and `Status` the other.
    sender: Mutex<Option<mpsc::UnboundedSender<StatusResponse>>>,
    receiver: Mutex<Option<mpsc::UnboundedReceiver<StatusResponse>>>,
}

/// One connection's calls.
struct Control {
    engine: Arc<Engine>,
    jobs: Mutex<HashMap<String, Arc<Job>>>,
}

pub(crate) async fn session(State(engine): Shared, mut request: Request) -> Response {
    let id = request.headers().get("x-docker-expose-session-uuid").and_then(|id| id.to_str().ok());
    let (id, upgrade) = (id.unwrap_or_default().to_owned(), hyper::upgrade::on(&mut request));
    tokio::spawn(async move {
        let (session, connection) = Session::open(upgrade.await?).await?;
        engine.builds.0.send_modify(|all| drop(all.insert(id.clone(), session)));
        let ended = connection.await;
        engine.builds.0.send_modify(|all| drop(all.remove(&id)));
        ended
    });
    switched("h2c")
}

pub(crate) async fn control(State(engine): Shared, mut request: Request) -> Response {
    let (control, upgrade) =
        (Arc::new(Control { engine, jobs: Mutex::default() }), hyper::upgrade::on(&mut request));
    let service = hyper::service::service_fn(move |request: hyper::Request<Incoming>| {
        let control = control.clone();
        async move { Ok::<_, Infallible>(control.answer(request).await) }
    });
    tokio::spawn(async move {
        http2::Builder::new(TokioExecutor::new()).serve_connection(upgrade.await?, service).await
    });
    switched("h2c")
}

async fn unary<Q, A, F>(request: hyper::Request<Incoming>, mut answer: impl FnMut(Q) -> F) -> Answer
where
    Q: Message + Default + 'static,
    A: Message + 'static,
    F: Future<Output = Result<A, Status>>,
{
    let service = tower::service_fn(|request: tonic::Request<Q>| {
        futures_util::TryFutureExt::map_ok(answer(request.into_inner()), tonic::Response::new)
    });
    Grpc::new(ProstCodec::<A, Q>::default()).unary(service, request).await
}

fn done<A>(answer: A) -> std::future::Ready<Result<A, Status>> {
    std::future::ready(Ok(answer))
}

impl Control {
    fn job(&self, reference: &str) -> Arc<Job> {
        let new = || {
            let (sender, receiver) = mpsc::unbounded_channel();
            Arc::new(Job {
                request: Mutex::default(),
                returned: watch::Sender::default(),
                sender: Some(sender).into(),
                receiver: Some(receiver).into(),
            })
        };
        self.jobs.lock().entry(reference.into()).or_insert_with(new).clone()
    }

    async fn answer(&self, request: hyper::Request<Incoming>) -> Answer {
        let build =
            request.headers().get("buildkit-controlapi-buildid").and_then(|id| id.to_str().ok());
        let (job, path) = (self.job(build.unwrap_or_default()), request.uri().path().to_owned());
        match path.trim_start_matches("/moby.buildkit.v1.") {
            "Control/Solve" => {
                unary(request, |it: SolveRequest| {
                    solve::solve(self.engine.clone(), self.job(&it.reference), it)
                })
                .await
            }
            "Control/Status" => {
                let service = tower::service_fn(|request: tonic::Request<Text>| {
                    let mut updates = self.job(&request.get_ref().text).receiver.lock().take();
                    let next = move |context: &mut std::task::Context<'_>| match &mut updates {
                        Some(updates) => {
                            updates.poll_recv(context).map(|update| update.map(Ok::<_, Status>))
                        }
                        None => None.into(),
                    };
                    done(tonic::Response::new(stream::poll_fn(next)))
                });
                Grpc::new(ProstCodec::<StatusResponse, Text>::default())
                    .server_streaming(service, request)
                    .await
            }
            "Control/ListWorkers" => {
                let platforms = vec![Platform {
                    architecture: self.engine.node.architecture.clone(),
                    os: "linux".into(),
                }];
                let workers = Workers { workers: vec![Worker { id: "coppice".into(), platforms }] };
                unary(request, |()| done(workers.clone())).await
            }
            "frontend.LLBBridge/Ping" => {
                let capabilities =
                    CAPABILITIES.map(|id| Capability { id: id.into(), is_enabled: true });
                unary(request, |()| done(Pong { capabilities: capabilities.to_vec() })).await
            }
            // Like BuildKit, it builds only when the result is exported.
            "frontend.LLBBridge/Solve" => {
                unary(request, |asked| {
                    *job.request.lock() = Some(asked);
                    done(())
                })
                .await
            }
            "frontend.LLBBridge/Evaluate" => unary(request, |()| done(())).await,
            "frontend.LLBBridge/Return" => {
                unary(request, |Return { error }| {
                    job.returned.send_replace(Some(error.map_or(Ok(()), |it| Err(it.message))));
                    done(())
                })
                .await
            }
            _ => Status::unimplemented(format!("Coppice does not support BuildKit's {path:.200}"))
                .into_http(),
        }
    }
}
