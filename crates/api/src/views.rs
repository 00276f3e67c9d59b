//! Records as clients see them.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use coppice_library::Template;
use coppice_model::{Record, Result};
use coppice_orchestrator::Node;
use coppice_protocol::api::{
    Lifecycle, Network, OnTimeout, PauseMode, Sandbox, SandboxInfo, SnapshotInfo, State,
    VolumeMount,
};
use coppice_protocol::templates::BASE;
use coppice_protocol::{envd, templates};
use coppice_store::Safety;
use futures_util::{Stream, StreamExt};
use jiff::Timestamp;
use serde::Serialize;

use crate::Options;

/// The SDKs require a `clientID`, and do not use it.
const CLIENT_ID: &str = "coppice";

pub(crate) fn sandbox(record: &Record, options: &Options) -> Sandbox {
    Sandbox {
        sandbox_id: record.id.clone(),
        template_id: record.template_id.clone(),
        alias: record.template_name.clone(),
        client_id: CLIENT_ID.to_owned(),
        envd_version: envd::VERSION.to_owned(),
        envd_access_token: record.access_token.clone(),
        traffic_access_token: record.ingress.traffic_token.clone(),
        domain: options.domain.clone(),
        cpu_count: record.manifest.machine.cpus,
        memory_mb: record.manifest.machine.memory_mib,
        node_id: record.node.clone(),
        image_digest: record.manifest.image_digest.clone(),
    }
}

/// A stream of JSON values, one a line.
pub(crate) fn lines(values: impl Stream<Item = impl Serialize> + Send + 'static) -> Response {
    let lines = values.map(|value| Ok::<_, Infallible>(format!("{}\n", serde_json::json!(value))));
    ([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response()
}

pub(crate) fn with_token(
    record: &Record,
    options: &Options,
    safety: Option<&Safety>,
) -> SandboxInfo {
    SandboxInfo {
        envd_access_token: Some(record.access_token.clone()),
        ..listed(record, options, safety)
    }
}

/// Without the token.
pub(crate) fn listed(record: &Record, options: &Options, safety: Option<&Safety>) -> SandboxInfo {
    let Record { manifest, policy, .. } = record;
    let pause_mode =
        if manifest.memory.is_some() { PauseMode::Full } else { PauseMode::Filesystem };
    let on_timeout = if policy.auto_pause { OnTimeout::Pause } else { OnTimeout::Kill };
    let (fault, fault_evidence) = record.verdict().map(|it| (it.fault, it.evidence)).unzip();
    SandboxInfo {
        sandbox_id: record.id.clone(),
        template_id: record.template_id.clone(),
        alias: record.template_name.clone(),
        client_id: CLIENT_ID.to_owned(),
        envd_version: envd::VERSION.to_owned(),
        envd_access_token: None,
        state: if record.is_paused() { State::Paused } else { State::Running },
        started_at: record.started_at,
        end_at: record.end_at,
        cpu_count: manifest.machine.cpus,
        memory_mb: manifest.machine.memory_mib,
        disk_size_mb: manifest.disk_bytes >> 20,
        metadata: record.metadata.clone(),
        lifecycle: Lifecycle { on_timeout, auto_resume: policy.auto_resume },
        domain: options.domain.clone(),
        allow_internet_access: record.egress.internet,
        network: network(record),
        volume_mounts: record
            .volumes
            .iter()
            .filter_map(|volume| {
                let drive = manifest.drives.get(volume.drive)?;
                Some(VolumeMount {
                    name: volume.name.clone(),
                    path: drive.path.clone(),
                    read_only: drive.read_only,
                })
            })
            .collect(),
        pause_mode: record.is_paused().then_some(pause_mode),
        paused_retention_seconds: policy.retention_seconds,
        expires_at: record.expires_at(),
        parent_sandbox_id: record.parent.clone(),
        in_repository: safety.filter(|_| record.is_paused()).map(|it| it.covers(manifest)),
        node_id: record.node.clone(),
        checkpoint_at: record.checkpoint.as_ref().map(|checkpoint| checkpoint.at),
        recovered_from: record.recovered_from,
        image_digest: manifest.image_digest.clone(),
        unresponsive_since: record.unresponsive_since(),
        fault,
        fault_evidence,
        recovered_turn: record.recovered_turn,
        networks: record.networks.clone(),
        container: record.container.as_deref().cloned(),
    }
}

fn network(Record { egress, ingress, .. }: &Record) -> Network {
    fn given<T: Clone>(list: &[T]) -> Option<Vec<T>> {
        (!list.is_empty()).then(|| list.to_vec())
    }
    let (rules, egress_proxy) = coppice_egress::visible(egress);
    Network {
        rules,
        egress_proxy,
        allow_out: given(&egress.allow),
        deny_out: given(&egress.deny),
        dns_servers: given(&egress.dns_servers),
        allow_public_traffic: Some(ingress.traffic_token.is_none()),
        expose_localhost_ports: Some(!ingress.hides_loopback),
        mask_request_host: ingress.mask_host.clone(),
        https_ports: given(&ingress.https_ports),
        ..Network::default()
    }
}

/// One template or snapshot, through `view`.
pub(crate) async fn alone<V>(
    node: &Node,
    template: &Template,
    view: fn(&Template, &Safety) -> V,
) -> Result<V> {
    Ok(view(template, &node.store.safety(vec![&template.record.manifest]).await?))
}

pub(crate) fn snapshot(template: &Template, safety: &Safety) -> SnapshotInfo {
    let key = &template.key;
    let name = key.name.as_ref().map(|name| format!("{}/{name}:{}", key.owner, key.tag));
    SnapshotInfo {
        snapshot_id: name.clone().unwrap_or_else(|| format!("{}:{}", key.id, key.tag)),
        names: name.into_iter().collect(),
        in_repository: safety.covers(&template.record.manifest),
    }
}

pub(crate) fn template(template: &Template, safety: &Safety) -> templates::Template {
    let Template { key, record: build, usage, .. } = template;
    let is_default = key.tag == coppice_model::Reference::DEFAULT_TAG;
    let tagged =
        |name: &String| if is_default { name.clone() } else { format!("{name}:{}", key.tag) };
    templates::Template {
        template_id: key.id.clone(),
        build_id: build.id.clone(),
        names: key.name.iter().map(tagged).collect(),
        aliases: key.name.iter().cloned().collect(),
        public: false,
        is_default: key.name.as_deref() == Some(BASE),
        created_at: Timestamp::from_microsecond(template.created_at).unwrap_or(build.built_at),
        updated_at: build.built_at,
        created_by: None,
        last_spawned_at: usage.last_spawned_at.and_then(|at| Timestamp::from_second(at).ok()),
        spawn_count: usage.spawn_count,
        build_count: build.count,
        // A template is recorded only once it is whole.
        build_status: "ready".to_owned(),
        cpu_count: build.manifest.machine.cpus,
        memory_mb: build.manifest.machine.memory_mib,
        disk_size_mb: build.manifest.disk_bytes >> 20,
        envd_version: envd::VERSION.to_owned(),
        image: build.image.as_ref().map(|image| image.label.clone()),
        user: build.manifest.defaults.user.clone(),
        workdir: build.manifest.defaults.workdir.clone(),
        in_repository: safety.covers(&build.manifest),
    }
}
