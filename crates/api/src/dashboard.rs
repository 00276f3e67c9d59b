//! The dashboard's files, and the routes that it alone needs.
//!
//! The files hold no data, so they need no key. The page asks for one, and uses the API with it.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use coppice_model::{OPERATOR, Page, Record, Selection};
use coppice_protocol::watching::{Activity, RecentBuild, SandboxOverview, Stage};

use crate::auth::{Caller, Operator};
use crate::error::{ApiError, Result};
use crate::extract::Id;

/// The page holds a key, so nothing but its own files may run in it.
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'";

/// The page asks for every sandbox again and again, so pairs beyond this many bytes are left out.
const METADATA_SHOWN: usize = 1024;

macro_rules! files {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../dashboard/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "index.html",
    "style.css",
    "actions.js",
    "api.js",
    "builds.js",
    "changes.js",
    "commands.js",
    "controls.js",
    "detail.js",
    "dom.js",
    "emulator.js",
    "episodes.js",
    "family.js",
    "filter.js",
    "findings.js",
    "format.js",
    "freshness.js",
    "live.js",
    "main.js",
    "nodes.js",
    "place.js",
    "requests.js",
    "rows.js",
    "runs.js",
    "shell.js",
    "stages.js",
    "terminal.js"
];

macro_rules! from_npm {
    ($path:literal) => {
        include_str!(concat!(env!("OUT_DIR"), "/node_modules/", $path))
    };
}

/// `build.rs` fetches these.
const DEPENDENCIES: &[(&str, &str)] = &[
    ("xterm.css", from_npm!("@xterm/xterm/css/xterm.css")),
    ("xterm.mjs", from_npm!("@xterm/xterm/lib/xterm.mjs")),
    ("addon-fit.mjs", from_npm!("@xterm/addon-fit/lib/addon-fit.mjs")),
];

pub(crate) async fn page() -> Result<Response> {
    file(Id("index.html".to_owned())).await
}

pub(crate) async fn file(Id(name): Id) -> Result<Response> {
    let missing = || ApiError::new(StatusCode::NOT_FOUND, "the dashboard has no such file");
    let mut all = FILES.iter().chain(DEPENDENCIES);
    let &(name, text) = all.find(|(known, _)| *known == name).ok_or_else(missing)?;
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        _ => "text/javascript; charset=utf-8",
    };
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    Ok((headers, text).into_response())
}

pub(crate) async fn overview(
    Caller { node, owner, .. }: Caller,
) -> Result<Json<Vec<SandboxOverview>>> {
    let wanted = Selection { owner: (owner != OPERATOR).then_some(owner), ..Selection::default() };
    let mut records = node.sandboxes.select(&wanted, Page::ALL).await?;
    records.sort_by_key(|record| std::cmp::Reverse(record.started_at));
    Ok(Json(records.iter().map(|record| overview_of(record)).collect()))
}

fn overview_of(record: &Record) -> SandboxOverview {
    let mut room = METADATA_SHOWN;
    let fits = |(key, value): &(&String, &String)| {
        room.checked_sub(key.len() + value.len() + 1).map(|left| room = left).is_some()
    };
    let shown = record.metadata.iter().filter(fits);
    SandboxOverview {
        sandbox_id: record.id.clone(),
        owner: record.owner.clone(),
        template: record.template_name.as_ref().unwrap_or(&record.template_id).clone(),
        parent_sandbox_id: record.parent.clone(),
        node_id: record.node.clone(),
        state: match record {
            _ if record.is_paused() => Activity::Paused,
            _ if record.is_hibernated() => Activity::Hibernated,
            _ if record.unresponsive_since().is_some() => Activity::Unresponsive,
            _ => Activity::Running,
        },
        started_at: record.started_at,
        memory_mb: record.manifest.machine.memory_mib,
        metadata: shown.map(|(key, value)| (key.clone(), value.clone())).collect(),
    }
}

pub(crate) async fn builds(Caller { node, owner, .. }: Caller) -> Json<Vec<RecentBuild>> {
    Json(node.library.builds.recent(Some(&*owner).filter(|&owner| owner != OPERATOR)))
}

pub(crate) async fn stages(Operator(api): Operator) -> Json<Vec<Stage>> {
    Json(api.node.store.tasks.stages.summary())
}
