//! `GET /metrics`, for Prometheus.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::Extension;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use coppice_orchestrator::Node;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::{Registry, Unit};

use crate::auth::Scraper;
use crate::traffic::Traffic;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(crate) async fn scrape(
    Scraper(api): Scraper,
    Extension(traffic): Extension<Arc<Traffic>>,
) -> Response {
    page(&traffic, Some(&api.node))
}

/// A gateway has no node.
pub(crate) fn page(traffic: &Traffic, node: Option<&Node>) -> Response {
    let (mut registry, mut text) = (Registry::with_prefix("coppice"), String::new());
    traffic.register(&mut registry);
    let panics = ConstCounter::new(coppice_supervise::panics());
    registry.register("panics", "Panics in background work, which was started again", panics);
    node.into_iter().for_each(|node| register(node, &mut registry));
    // Writing to a string cannot fail.
    let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    ([(header::CONTENT_TYPE, OPENMETRICS)], text).into_response()
}

fn register(node: &Node, registry: &mut Registry) {
    let stages = node.store.tasks.stages.histograms.clone();
    registry.register_with_unit("stage", "The stages of operations", Unit::Seconds, stages);
    let (memory, sandboxes) = (node.sandboxes.memory(), Family::<_, Gauge>::default());
    let paused = node.sandboxes.services.table.paused_count();
    let counts = [
        ("running", memory.awake.into()),
        ("hibernated", memory.hibernated.into()),
        ("paused", paused.try_into().unwrap_or(i64::MAX)),
    ];
    for (state, count) in counts {
        sandboxes.get_or_create(&[("state", state)]).set(count);
    }
    registry.register("sandboxes", "The sandboxes that this node holds", sandboxes);
    for (name, help, mib) in [
        ("memory_total", "Of the host, or of a cgroup that has less left", memory.total_mib.into()),
        ("memory_available", "What is left of it", memory.available_mib.into()),
        (
            "memory_allocated",
            "The sizes of all sandboxes that are not paused",
            memory.allocated_mib,
        ),
    ] {
        registry.register_with_unit(name, help, Unit::Bytes, ConstGauge::new(mib << 20));
    }
    for (name, help, value) in [
        ("memory_pressure", "From 0 for none to 5 for the brake", memory.pressure as u32),
        ("waiting_starts", "Starts that wait for memory", memory.waiting),
        ("warm_vms", "VMs that wait in the pool", memory.warm),
        ("spares", "Namespaces, disks and VMMs that wait for a restore", memory.spares),
        ("ready", "Whether the node takes new sandboxes", node.store.ownership.takes_work().into()),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
    let lost = ConstCounter::new(node.sandboxes.services.table.lost_count());
    registry.register("lost_sandboxes", "Sandboxes that ended as lost", lost);
    register_storage(node, registry);
}

fn register_storage(node: &Node, registry: &mut Registry) {
    let (disk, (unsent_layers, unsent_bytes)) = (node.capacity.disk(), node.store.unsent());
    for (name, help, bytes) in [
        ("disk_total", "Of the data folder's file system", disk.space.total),
        ("disk_available", "What is left of it", disk.space.available),
        ("disk_reserved", "New work is refused while less is left", disk.reserved()),
        ("unsent", "The size of the layers that wait for their upload", unsent_bytes),
    ] {
        registry.register_with_unit(name, help, Unit::Bytes, ConstGauge::new(bytes));
    }
    for (name, help, count) in [
        (
            "disk_waiting",
            "Guests' disks whose writes wait for space",
            node.governor.waiting_disks.load(Relaxed),
        ),
        ("unsent_layers", "Layers that wait for their upload to the repository", unsent_layers),
    ] {
        registry.register(name, help, ConstGauge::new(count));
    }
    let evictions = ConstCounter::new(node.governor.evictions.load(Relaxed));
    registry.register("disk_evictions", "VMs that were ended for filling the disk", evictions);
    let fallbacks = ConstCounter::new(node.hypervisor.launcher.blockd.fallbacks());
    registry.register("ublk_fallbacks", "Disks that got FUSE because ublk failed", fallbacks);
}
