//! Nodes with no VMs. Each has a port, renews a real lease, and commits a real record for a create.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use coppice_catalog::{Catalog, Lease};
use coppice_cluster::Report;
use coppice_model::Record;
use coppice_model::ids::digest;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

/// As a real node has them by default.
const LEASE_SECONDS: u32 = 20;
const BEAT: Duration = Duration::from_secs(2);
const TOTAL_MIB: u32 = 1 << 18;
const SANDBOX_MIB: u32 = 64;

pub struct Simulated {
    pub url: String,
    pub held: AtomicU32,
    lease: Lease,
    catalog: Arc<Catalog>,
    /// Those of a real sandbox and a real node.
    record: Arc<Record>,
    report: Report,
}

impl Simulated {
    pub async fn start(
        number: u32,
        catalog: Arc<Catalog>,
        (record, mut report): (Arc<Record>, Report),
        tasks: &mut JoinSet<Result<()>>,
    ) -> Result<Arc<Self>> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("http://{}", listener.local_addr()?);
        (report.url, report.cores, report.memory.total_mib) = (Some(url.clone()), 64, TOTAL_MIB);
        // As long a list as a node ever has.
        report.warm = (0..128).map(|place| u32::MAX - place).collect();
        let lease = Lease {
            node: format!("simulated-{number}"),
            token: String::new(),
            seconds: LEASE_SECONDS,
        };
        let node = Arc::new(Self { url, held: 0.into(), lease, catalog, record, report });
        node.renew().await?;
        let (this, server) = (node.clone(), node.clone());
        tasks.spawn(async move {
            tokio::time::sleep(BEAT * (number % 100) / 100).await;
            loop {
                this.renew().await?;
                tokio::time::sleep(BEAT).await;
            }
        });
        tasks.spawn(async move {
            loop {
                let ((stream, _), node) = (listener.accept().await?, server.clone());
                stream.set_nodelay(true)?;
                let service = service_fn(move |request| node.clone().answer(request));
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(TokioIo::new(stream), service),
                );
            }
        });
        Ok(node)
    }

    async fn renew(&self) -> Result<()> {
        let (mut report, held) = (self.report.clone(), self.held.load(Relaxed));
        report.memory.available_mib = TOTAL_MIB.saturating_sub(held.saturating_mul(SANDBOX_MIB));
        report.memory.awake = held;
        ensure!(self.catalog.renew(&self.lease, "", true, &report).await?, "a lease was refused");
        Ok(())
    }

    /// A create gets the new sandbox's ID, and anything else an empty answer.
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<String>> {
        if request.method() != Method::POST {
            return Ok(Response::default());
        }
        request.collect().await?;
        let (mut record, node) = (Record::clone(&self.record), &self.lease.node);
        record.id =
            format!("{:.21}", digest(format!("{node} {}", self.held.fetch_add(1, Relaxed))));
        (record.node, record.started_at) = (Some(node.clone()), jiff::Timestamp::now());
        ensure!(
            coppice_cluster::put_record(&self.catalog, &record, &[]).await?,
            "a record was refused"
        );
        Ok(Response::builder().status(StatusCode::CREATED).body(record.id)?)
    }
}
