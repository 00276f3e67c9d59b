//! Carries out the steps that the policy chooses.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_protocol::control::{PAGE_OUT_ROUTE, TRIM_ROUTE};
use tokio::time::{sleep, timeout};

use super::gauge::mib;
use super::policy::Step;
use crate::error::{Context, Result};
use crate::guest;
use crate::link::Link;
use crate::node::Node;
use crate::page_cache::Uncache;
use crate::table::Status;

const GUEST_LIMIT: Duration = Duration::from_secs(120);
const BALLOON_LIMIT: Duration = Duration::from_secs(60);
const BALLOON_INTERVAL: Duration = Duration::from_millis(500);
/// What a balloon leaves of the memory that a guest could use.
const LEFT_MIB: u32 = 64;

/// Says whether the step was taken.
pub(super) async fn take(
    node: &Node,
    status: &Status,
    link: &Arc<Link>,
    step: Step,
) -> Result<bool> {
    let ask_guest = async |route, uncache| {
        let agreed = guest::order(link, route, Vec::new(), GUEST_LIMIT).await;
        if agreed.step("reach the guest")? {
            // The kernel drops them anyway when it needs to, and an older block daemon refuses.
            let _ = uncache_for(node, status, uncache).await;
            return Ok(true);
        }
        Ok(false)
    };
    match step {
        Step::Trim => ask_guest(TRIM_ROUTE, Uncache::FreeMemory).await,
        Step::PageOut => ask_guest(PAGE_OUT_ROUTE, Uncache::Swap).await,
        Step::Balloon => {
            let inflated = inflate(node, status, link).await;
            status.ask(node, |s| Box::pin(s.balloon(0))).await.and(inflated)
        }
        Step::Hibernate => {
            // The wait is here, where it holds up no request to the sandbox.
            let _turn = node.governor.hibernations.acquire().await;
            let unused = node.governor.rules().hibernate_after_seconds;
            status
                .ask(node, move |s| Box::pin(s.hibernate(Duration::from_secs(unused.into()))))
                .await
        }
        Step::Stall => status.ask(node, |s| Box::pin(s.stall())).await.map(|()| true),
        Step::Spill => {
            // A step that is ahead in the sandbox's queue gives way.
            link.urged.notify_one();
            status.ask(node, |s| Box::pin(s.spill())).await.map(|()| true)
        }
    }
}

/// What a survey finds to do, whatever the pressure.
pub(super) async fn tend(
    node: Arc<Node>,
    status: Status,
    uncache: bool,
    is_hog: Option<bool>,
) -> Result<()> {
    if let Some(is_hog) = is_hog {
        status.ask(&node, move |s| Box::pin(async move { s.give_way(is_hog) })).await?;
    }
    if uncache {
        uncache_for(&node, &status, Uncache::Layers).await?;
    }
    Ok(())
}

async fn uncache_for(node: &Node, status: &Status, what: Uncache) -> Result<()> {
    status.ask(node, move |s| Box::pin(async move { s.uncache(what) })).await?.await
}

/// Fills the balloon, for the caller to empty it at once: the host has freed its pages by then, and
/// the guest is not left with less memory than it was promised.
///
/// A guest hands out the pages that it freed last first, so the VM's private size is enough to ask.
async fn inflate(node: &Node, status: &Status, link: &Link) -> Result<bool> {
    let unused_mib = async || {
        let metrics =
            guest::metrics(link, &status.record.access_token).await.step("ask the guest")?;
        Result::Ok(mib(metrics.mem_total.saturating_sub(metrics.mem_used)))
    };
    let private = status.meter.and_then(|meter| meter.private_bytes()).map_or(0, mib);
    let (before, start) = (unused_mib().await?, Instant::now());
    let most = before.min(status.record.manifest.machine.memory_mib).saturating_sub(LEFT_MIB);
    let size = (private + private / 4).min(most);
    status.ask(node, move |s| Box::pin(s.balloon(size))).await?;
    let full = async {
        // A new request may bring work that needs the memory.
        while link.last_asked() < start {
            sleep(BALLOON_INTERVAL).await;
            if before.saturating_sub(unused_mib().await?) >= size - size / 16 {
                return Ok(true);
            }
        }
        Ok(false)
    };
    timeout(BALLOON_LIMIT, full).await.unwrap_or(Ok(true))
}
