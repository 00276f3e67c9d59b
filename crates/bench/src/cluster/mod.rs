//! A simulation: a real gateway and a real PostgreSQL, in front of nodes that run no VMs.

pub mod postgres;
mod simulated;

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use coppice_catalog::Catalog;
use coppice_cluster::Report;
use coppice_model::OPERATOR;
use coppice_protocol::api::{SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER};
use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::BodyExt;
use hyper::Request;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::task::JoinSet;

use self::postgres::Postgres;
use self::simulated::Simulated;
use crate::{Run, host, timed};

const CREATES_IN_FLIGHT: usize = 64;
/// The creates are timed in this many parts.
const PARTS: u32 = 10;
const REQUESTS: usize = 2000;

type Http = Client<HttpConnector, String>;

async fn send(http: &Http, request: Request<String>) -> Result<String> {
    let (head, body) = http.request(request).await?.into_parts();
    let body = String::from_utf8(body.collect().await?.to_bytes().into())?;
    ensure!(head.status.is_success(), "{}: {body}", head.status);
    Ok(body)
}

/// Of a process and its children, ended ones too, in microseconds.
fn cpu_of(pid: u32) -> f64 {
    let read =
        |file: &str| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let stat = read("stat");
    let times = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(4);
    let own: f64 = times.filter_map(|ticks| ticks.parse::<f64>().ok()).sum();
    let is_child = |other: &u32| {
        let status = std::fs::read_to_string(format!("/proc/{other}/status")).unwrap_or_default();
        status.contains(&format!("PPid:\t{pid}\n"))
    };
    let all = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let children =
        all.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_child);
    own * 1e6 / rustix::param::clock_ticks_per_second() as f64 + children.map(cpu_of).sum::<f64>()
}

impl Run<'_> {
    pub(crate) async fn cluster(&mut self) -> Result<()> {
        let sandbox = self.coppice.create().await?;
        let record =
            serde_json::to_string(&self.node.sandboxes.info(OPERATOR, &sandbox.sandbox_id)?)?;
        let model = (serde_json::from_str(&record)?, Report::of(&self.node.sandboxes));
        self.coppice.client.kill(&sandbox.sandbox_id).await?;

        let (postgres, mut tasks, mut nodes) =
            (Postgres::start().await?, JoinSet::new(), Vec::new());
        let catalog = Arc::new(Catalog::connect(&postgres.url).await?);
        for number in 0..self.options.nodes {
            nodes.push(
                Simulated::start(number, catalog.clone(), Clone::clone(&model), &mut tasks).await?,
            );
        }
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let mut gateway = tokio::process::Command::new(&self.node.config.program);
        gateway.env_clear().envs([("COPPICE_CATALOG", &*postgres.url), ("COPPICE_LOG", "warn")]);
        let gateway = gateway
            .args(["gateway", "--listen", &address.to_string()])
            .kill_on_drop(true)
            .spawn()?;
        host::until("the gateway to listen", || TcpStream::connect(address).is_ok()).await?;
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        let (http, url) =
            (Client::builder(TokioExecutor::new()).build(connector), format!("http://{address}"));

        let pids = [gateway.id().context("the gateway has ended")?, postgres.pid()];
        let (size, mut ids) = (self.options.placements / PARTS, Vec::new());
        let [mut rates, mut costs, mut gateway_costs, mut catalog_costs] =
            [const { Vec::new() }; 4];
        for _ in 0..PARTS {
            let create = async |_| {
                let body = r#"{"templateID": "base", "timeout": 3600}"#.to_owned();
                send(&http, Request::post(format!("{url}/v2/sandboxes")).body(body)?).await
            };
            let creates = stream::iter(0..size).map(create).buffer_unordered(CREATES_IN_FLIGHT);
            let before = pids.map(cpu_of);
            let (ms, made) = timed(creates.try_collect::<Vec<_>>()).await?;
            let [gateway, catalog] =
                [0, 1].map(|it| (cpu_of(pids[it]) - before[it]) / f64::from(size));
            ids.extend(made);
            rates.push(f64::from(size) * 1e3 / ms);
            costs.push(gateway + catalog);
            gateway_costs.push(gateway);
            catalog_costs.push(catalog);
        }
        tasks.try_join_next().transpose()?.transpose()?;
        let report = &mut self.report;
        report.add("simulation: placements", "/s", &rates).at_least(2000.0);
        report.add("simulation: gateway CPU for each", "us", &gateway_costs);
        report.add("simulation: PostgreSQL CPU for each", "us", &catalog_costs);
        let (early, late) = (&costs[..3], &costs[costs.len() - 3..]);
        report
            .add("simulation: CPU for a late one", "us", late)
            .against("an early one", early)
            .within(1.2);
        let held: Vec<_> = nodes.iter().map(|node| f64::from(node.held.load(Relaxed))).collect();
        report.add("simulation: sandboxes on a node", "", &held);

        let [mut direct, mut first, mut forwarded, mut views] = [const { Vec::new() }; 4];
        let get = async |url: &str, id: &str| {
            let request = Request::get(format!("{url}/health")).header(SANDBOX_ID_HEADER, id);
            let request = request.header(SANDBOX_PORT_HEADER, "49983").body(String::new())?;
            anyhow::Ok(timed(send(&http, request)).await?.0)
        };
        for (id, node) in ids.iter().step_by(ids.len().div_ceil(REQUESTS)).zip(nodes.iter().cycle())
        {
            first.push(get(&url, id).await?);
            forwarded.push(get(&url, id).await?);
            direct.push(get(&node.url, id).await?);
        }
        for _ in 0..self.options.rounds {
            views.push(timed(catalog.nodes::<Report>(None)).await?.0);
        }
        let limit = crate::report::median(&direct) + 1.0;
        report
            .add("simulation: forwarded request", "ms", &forwarded)
            .against("a direct one", &direct)
            .at_most(limit);
        report
            .add("simulation: a sandbox's first", "ms", &first)
            .against("a direct one", &direct)
            .at_most(limit);
        report.add("simulation: reading all nodes", "ms", &views);
        Ok(())
    }
}
