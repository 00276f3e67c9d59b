//! The control plane's routes.

use std::sync::{Arc, OnceLock};

use axum::http::{Method, StatusCode, Uri};
use axum::{Json, Router};
use coppice_protocol::api::{
    Connect, Drained, Fork, Forked, JsonMap, Killed, Network, NewSandbox, NewSnapshot, NodeInfo,
    Outcomes, Pause, Refresh, Rename, Rollback, Sandbox, SandboxInfo, SetRetention, SetTimeout,
    SnapshotInfo,
};
use coppice_protocol::builds::{
    AssignTags, BuildInfo, BuildStatus, NewBuild, RemoveTags, Reserved, StartBuild, Tag, Tagged,
    UploadLink,
};
use coppice_protocol::cluster::{Drain, Member};
use coppice_protocol::egress::{NewSecret, RecordedAnswer, Recording, Secret, SecretUpdate};
use coppice_protocol::images::{Commit, Image, ImageQuery, PullImage, TagImage};
use coppice_protocol::keys::{Key, MetricsKey, NewKey};
use coppice_protocol::memory::NodeMemory;
use coppice_protocol::networks::{NewNetwork, PrivateNetwork, SetNetworks};
use coppice_protocol::records::{
    ChangedPath, ChangesQuery, Logs, Metric, RecordQuery, Report, Run, SetReward, Summary, Turn,
};
use coppice_protocol::storage::{
    Collect, Collected, Convert, Converted, NodeStorage, Push, Pushed,
};
use coppice_protocol::templates::{Pull, Template};
use coppice_protocol::volumes::{NewVolume, Volume};
use coppice_protocol::watching::{RecentBuild, SandboxOverview, Stage};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::listing::{self, SandboxQuery, TemplateQuery};
use crate::openapi::Routes;
use crate::paging::PageQuery;
use crate::{
    Api, builds, changes, containers, dashboard, groups, idempotency, images, metrics, networks,
    node, recordings, records, sandboxes, secrets, templates, traffic, volumes,
};

pub(crate) fn router(api: Api) -> Router {
    let mut routes = Routes::new();
    for add in [
        sandbox_routes,
        container_routes,
        record_routes,
        template_routes,
        volume_routes,
        node_routes,
        egress_routes,
        watching_routes,
    ] {
        add(&mut routes);
    }
    let document = Arc::new(OnceLock::<Value>::new());
    let served = document.clone();
    let serve = move || std::future::ready(Json(served.get().cloned()));
    routes.add("GET /openapi.json", serve, "This document").keyless(None).gives::<Value>(200);
    let (router, finished) = routes.finish();
    document.get_or_init(|| finished);
    router
        .route_layer(axum::middleware::from_fn_with_state(api.clone(), idempotency::once))
        .route_layer(axum::middleware::from_fn(traffic::mark_route))
        .fallback(async |method, uri| no_route(StatusCode::NOT_FOUND, &method, &uri))
        .method_not_allowed_fallback(async |method, uri| {
            no_route(StatusCode::METHOD_NOT_ALLOWED, &method, &uri)
        })
        .with_state(api)
}

fn no_route(status: StatusCode, method: &Method, uri: &Uri) -> ApiError {
    ApiError::new(status, format!("{method} {} is not a route of this node", uri.path()))
}

#[rustfmt::skip]
fn sandbox_routes(r: &mut Routes) {
    r.add("POST /v2/sandboxes", sandboxes::create::<300>, "Create a sandbox").body::<NewSandbox>().gives::<Sandbox>(201);
    r.add("POST /sandboxes", sandboxes::create::<15>, "Create, for 15 s by default").body::<NewSandbox>().gives::<Sandbox>(201);
    r.add("POST /sandboxes-cold", sandboxes::create::<300>, "Create from an image").body::<NewSandbox>().gives::<Sandbox>(201);
    r.add("GET /v2/sandboxes", listing::sandboxes, "List sandboxes").query::<SandboxQuery>().gives::<Vec<SandboxInfo>>(200);
    r.add("GET /sandboxes", listing::running_sandboxes, "List those that run").query::<SandboxQuery>().gives::<Vec<SandboxInfo>>(200);
    r.add("DELETE /sandboxes", groups::kill, "Kill by metadata").query::<groups::ByMetadata>().gives::<Killed>(200);
    r.add("POST /sandboxes/pause", groups::pause, "Pause by metadata").query::<groups::ByMetadata>().body::<Pause>().gives::<Outcomes>(200);
    r.add("POST /sandboxes/resume", groups::resume, "Resume by metadata").query::<groups::ByMetadata>().body::<Connect>().gives::<Outcomes>(200);
    r.add("GET /sandboxes/{id}", sandboxes::info, "Describe a sandbox").gives::<SandboxInfo>(200);
    r.add("DELETE /sandboxes/{id}", sandboxes::kill, "Kill a sandbox").ends(204);
    for route in ["POST /v2/sandboxes/{id}/connect", "POST /sandboxes/{id}/connect"] {
        r.add(route, sandboxes::connect, "Resume, or lengthen a life").body::<Connect>().gives::<Sandbox>(200).gives::<Sandbox>(201);
    }
    r.add("POST /sandboxes/{id}/resume", sandboxes::resume, "Resume").body::<Connect>().gives::<Sandbox>(201);
    r.add("POST /sandboxes/{id}/timeout", sandboxes::set_timeout, "Set the time left").body::<SetTimeout>().ends(204);
    r.add("POST /sandboxes/{id}/refreshes", sandboxes::refresh, "Lengthen a life").body::<Refresh>().ends(204);
    r.add("POST /sandboxes/{id}/pause", sandboxes::pause, "Pause").body::<Pause>().ends(204);
    r.add("PUT /sandboxes/{id}/paused-retention", sandboxes::set_retention, "Limit the time paused").body::<SetRetention>().ends(204);
    r.add("PUT /sandboxes/{id}/network", sandboxes::set_network, "Replace the egress policy").body::<Network>().ends(204);
    r.add("POST /sandboxes/{id}/fork", sandboxes::fork, "Fork").body::<Fork>().gives::<Vec<Forked>>(201);
    r.add("POST /sandboxes/{id}/snapshots", sandboxes::snapshot, "Make a snapshot").body::<NewSnapshot>().gives::<SnapshotInfo>(201);
    r.add("POST /sandboxes/{id}/rollback", sandboxes::rollback, "Go back to a snapshot or a turn").body::<Rollback>().gives::<Sandbox>(200);
    r.add("GET /sandboxes/{id}/tcp/{port}", sandboxes::tunnel, "With `Upgrade: tcp`, a byte stream to a port").ends(101);
    r.add("GET /snapshots", listing::snapshots, "List snapshots").query::<TemplateQuery>().gives::<Vec<SnapshotInfo>>(200);
    r.add("GET /snapshots/{id}", templates::snapshot, "Describe a snapshot").gives::<SnapshotInfo>(200);
    r.add("GET /sandboxes/{id}/custom-extension-params", sandboxes::params, "Its parameters for the hooks").gives::<JsonMap>(200);
    r.add("PATCH /sandboxes/{id}/custom-extension-params", sandboxes::patch_params, "Change those").body::<JsonMap>().gives::<JsonMap>(200);
    r.add("PUT /sandboxes/{id}/networks", networks::set, "Replace the private networks that it has joined").body::<SetNetworks>().ends(204);
    r.add("POST /networks", networks::create, "Create a private network").body::<NewNetwork>().gives::<PrivateNetwork>(201);
    r.add("GET /networks", networks::list, "List private networks").gives::<Vec<PrivateNetwork>>(200);
    r.add("GET /networks/{id}", networks::info, "Describe one").gives::<PrivateNetwork>(200);
    r.add("DELETE /networks/{id}", networks::remove, "Remove one").ends(204);
}

#[rustfmt::skip]
fn container_routes(r: &mut Routes) {
    r.add("GET /containers/{id}", containers::find, "Find a container by its name").gives::<SandboxInfo>(200);
    r.add("GET /sandboxes/{id}/watch", containers::follow, "Describe a sandbox at each change, a line each time").ends(200);
    r.add("POST /sandboxes/{id}/rename", containers::rename, "Rename a container").body::<Rename>().ends(204);
    r.add("POST /sandboxes/{id}/commit", containers::commit, "Make an image of a container").body::<Commit>().gives::<Image>(201);
    r.add("GET /images", images::list, "List the key's images, or find one").query::<ImageQuery>().gives::<Vec<Image>>(200);
    r.add("POST /images/pull", images::pull, "Keep a registry's image").body::<PullImage>().ends(200);
    r.add("POST /images/tag", images::tag, "Give an image another name").body::<TagImage>().gives::<Image>(200);
    r.add("DELETE /images", images::remove, "Remove an image's name").query::<ImageQuery>().ends(204);
}

#[rustfmt::skip]
fn record_routes(r: &mut Routes) {
    r.add("GET /records", records::list, "List sandboxes, ended ones too").query::<RecordQuery>().gives::<Vec<Summary>>(200);
    r.add("GET /records/export", records::export, "Their records in full, one a line").query::<RecordQuery>().ends(200);
    r.add("GET /runs", records::runs, "Sum up the records of each value of a label").query::<records::RunQuery>().gives::<Vec<Run>>(200);
    r.add("PUT /sandboxes/{id}/reward", records::set_reward, "Note a reward on a record").body::<SetReward>().ends(204);
    for route in ["GET /sandboxes/{id}/changes", "GET /snapshots/{id}/changes"] {
        r.add(route, changes::list, "The paths that differ from what it started from").query::<ChangesQuery>().gives::<Vec<ChangedPath>>(200);
    }
    r.add("GET /sandboxes/{id}/turns", changes::turns, "List its turns").gives::<Vec<Turn>>(200);
    r.add("DELETE /sandboxes/{id}/turns", changes::remove_turns, "Remove its turns").ends(204);
    r.add("GET /sandboxes/{id}/record", records::report, "What happened in a sandbox").gives::<Report>(200);
    r.add("GET /v2/sandboxes/{id}/logs", records::logs, "Its events").query::<records::LogQuery>().gives::<Logs>(200);
    r.add("GET /sandboxes/{id}/logs", records::old_logs, "Its events, in the older form").query::<records::LogQuery>().gives::<Value>(200);
    r.add("GET /sandboxes/{id}/metrics", records::metrics, "Its metrics").query::<records::Span>().gives::<Vec<Metric>>(200);
    r.add("GET /sandboxes/metrics", records::latest_metrics, "The latest of several").query::<records::Ids>().gives::<Value>(200);
}

#[rustfmt::skip]
fn template_routes(r: &mut Routes) {
    r.add("GET /v2/templates", listing::templates, "List templates, an entry for each tag").query::<TemplateQuery>().gives::<Vec<Template>>(200);
    r.add("GET /templates", listing::all_templates, "The same, in one answer unless `limit` is given").query::<TemplateQuery>().gives::<Vec<Template>>(200);
    r.add("PATCH /v2/templates/{id}", templates::update, "Keep a template private").body::<templates::Update>().gives::<Value>(200);
    r.add("GET /v2/templates/{id}", templates::info, "Describe a template").gives::<Template>(200);
    r.add("GET /templates/aliases/{id}", templates::alias, "Look a name up").gives::<Value>(200);
    r.add("DELETE /templates/{id}", templates::remove, "Remove a template or snapshot").ends(204);
    r.add("GET /templates/{id}/tags", templates::tags, "List its tags").gives::<Vec<Tag>>(200);
    r.add("POST /templates/tags", templates::assign_tags, "Tag a build").body::<AssignTags>().gives::<Tagged>(201);
    r.add("DELETE /templates/tags", templates::remove_tags, "Remove tags").body::<RemoveTags>().ends(204);
    r.add("POST /templates/pull", images::from_registry, "Make a template of a registry's image").body::<Pull>().ends(200);
    r.add("POST /templates/import", images::from_body, "Make a template of the image in the body").query::<Pull>().bytes().ends(200);
    r.add("POST /images/convert", images::convert, "Convert an image ahead of time").body::<Convert>().gives::<Converted>(200);
    r.add("POST /images/push", images::push, "Publish a disk as an overlaybd image").body::<Push>().gives::<Pushed>(200);
    r.add("POST /v3/templates", builds::reserve, "Reserve a build").body::<NewBuild>().gives::<Reserved>(202);
    r.add("GET /templates/{id}/files/{hash}", builds::upload_link, "Ask where to upload files").gives::<UploadLink>(201);
    r.add("PUT /uploads/{ticket}", builds::upload, "Upload a tar").keyless(None).bytes().ends(200);
    r.add("POST /v2/templates/{id}/builds/{build}", builds::start, "Start a build").body::<StartBuild>().ends(202);
    r.add("DELETE /v2/templates/{id}/builds/{build}", builds::cancel, "Cancel a build").ends(204);
    r.add("GET /templates/{id}/builds/{build}/status", builds::status, "Follow a build").query::<builds::StatusQuery>().gives::<BuildStatus>(200);
    r.add("GET /templates/{id}/builds", builds::list, "List builds").query::<builds::ListQuery>().gives::<Vec<BuildInfo>>(200);
}

#[rustfmt::skip]
fn volume_routes(r: &mut Routes) {
    r.add("POST /volumes", volumes::create, "Create a volume").body::<NewVolume>().gives::<Volume>(201);
    r.add("GET /volumes", volumes::list, "List volumes").gives::<Vec<Volume>>(200);
    r.add("GET /volumes/{id}", volumes::info, "Describe a volume").gives::<Volume>(200);
    r.add("DELETE /volumes/{id}", volumes::remove, "Remove a volume").ends(204);
    for (method, kind, summary, status) in [
        ("GET", "path", "Describe a path", 200),
        ("PATCH", "path", "Set its uid, gid or mode", 200),
        ("DELETE", "path", "Remove a path", 204),
        ("GET", "dir", "List a folder", 200),
        ("POST", "dir", "Make a folder", 201),
        ("GET", "file", "Read a file", 200),
        ("PUT", "file", "Write a file", 201),
    ] {
        let operation = r.add(&format!("{method} /volumecontent/{{id}}/{kind}"), volumes::content, summary);
        let operation = operation.keyless(Some("volume")).query::<volumes::ContentQuery>().fails::<volumes::ContentError>();
        match method { "PUT" => operation.bytes(), "PATCH" => operation.body::<Value>(), _ => operation }.ends(status);
    }
}

#[rustfmt::skip]
fn node_routes(r: &mut Routes) {
    r.add("GET /health", async || Json(json!({"status": "ok"})), "Is the node up").keyless(None).gives::<Value>(200);
    r.add("GET /ready", node::ready, "Does it take new sandboxes").keyless(None).gives::<Value>(200);
    r.add("GET /nodes", node::members, "List the nodes").gives::<Vec<Member>>(200);
    r.add("GET /nodes/{id}", node::member, "Describe one of them").gives::<Member>(200);
    r.add("POST /nodes/{id}/drain", node::vacate, "Empty it, and stop it").body::<Drain>().gives::<Drained>(200);
    r.add("GET /node", node::info, "Describe the node").gives::<NodeInfo>(200);
    r.add("GET /node/memory", node::memory, "Memory, and the pressure on it").gives::<NodeMemory>(200);
    r.add("GET /node/storage", node::storage, "Where the space went").gives::<NodeStorage>(200);
    r.add("GET /node/metrics-key", node::key_for_metrics, "The key that can only read /metrics").gives::<MetricsKey>(200);
    r.add("POST /node/gc", node::collect, "Free what nothing uses").body::<Collect>().gives::<Collected>(200);
    r.add("POST /node/drain", node::drain, "Pause everything and stop").gives::<Drained>(200);
    r.add("POST /keys", node::create_key, "Create a key").body::<NewKey>().gives::<Key>(201);
    r.add("GET /keys", node::list_keys, "List keys").gives::<Vec<Key>>(200);
    r.add("DELETE /keys/{name}", node::revoke_key, "Revoke a key").ends(204);
}

#[rustfmt::skip]
fn egress_routes(r: &mut Routes) {
    r.add("POST /secrets", secrets::create, "Create a secret").body::<NewSecret>().gives::<Secret>(201);
    r.add("GET /secrets", secrets::list, "List secrets, without their values").query::<PageQuery>().gives::<Vec<Secret>>(200);
    r.add("GET /secrets/{id}", secrets::info, "Describe one").query::<secrets::SecretQuery>().gives::<Secret>(200);
    r.add("POST /secrets/{id}", secrets::update, "Give it a new value").body::<SecretUpdate>().gives::<Secret>(200);
    r.add("DELETE /secrets/{id}", secrets::remove, "Remove it").ends(204);
    r.add("GET /recordings", recordings::list, "List recordings of the network").query::<PageQuery>().gives::<Vec<Recording>>(200);
    r.add("GET /recordings/{name}", recordings::info, "Describe one").gives::<Recording>(200);
    r.add("GET /recordings/{name}/requests", recordings::requests, "List its answers").query::<PageQuery>().gives::<Vec<RecordedAnswer>>(200);
    r.add("GET /recordings/{name}/export", recordings::export, "All of it, as a tar").ends(200);
    r.add("POST /recordings/{name}/import", recordings::import, "Make one from such a tar").bytes().gives::<Recording>(201);
    r.add("DELETE /recordings/{name}", recordings::remove, "Remove one").ends(204);
}

#[rustfmt::skip]
fn watching_routes(r: &mut Routes) {
    r.add("GET /dashboard", dashboard::page, "The dashboard").keyless(None).ends(200);
    r.add("GET /dashboard/{file}", dashboard::file, "One of its files").keyless(None).ends(200);
    r.add("GET /overview", dashboard::overview, "Every sandbox, in brief").gives::<Vec<SandboxOverview>>(200);
    r.add("GET /node/builds", dashboard::builds, "The builds of the last hour").gives::<Vec<RecentBuild>>(200);
    r.add("GET /node/stages", dashboard::stages, "Latency by stage").gives::<Vec<Stage>>(200);
    r.add("GET /metrics", metrics::scrape, "Metrics for Prometheus").ends(200);
}
