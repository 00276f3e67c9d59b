//! Carries out the steps that the policy chooses.

use std::sync::Arc;
use std::time::Duration;

use coppice_machine::{Link, Uncache, guest};
use coppice_model::{Context, Result};
use coppice_protocol::control::{PAGE_OUT_ROUTE, TRIM_ROUTE};
use tokio::time::{Instant, sleep, timeout};

use super::Governor;
use super::gauge::mib;
use super::policy::Step;
use crate::request::{Command, Request};
use crate::sandboxes::Sandboxes;
use crate::table::Status;

const GUEST_LIMIT: Duration = Duration::from_secs(120);
const BALLOON_LIMIT: Duration = Duration::from_secs(60);
const BALLOON_INTERVAL: Duration = Duration::from_millis(500);
/// What a balloon leaves of the memory that a guest could use.
const LEFT_MIB: u32 = 64;

/// Says whether the step was taken.
pub(super) async fn take(
    governor: &Governor,
    status: &Status,
    link: &Arc<Link>,
    step: Step,
) -> Result<bool> {
    let sandboxes = &governor.sandboxes;
    let ask_guest = async |route, uncache| {
        let agreed = guest::order(link, route, Vec::new(), GUEST_LIMIT).await;
        if agreed.step("reach the guest")? {
            // The kernel drops them anyway when it needs to.
            let _ = uncache_for(sandboxes, status, uncache).await;
            return Ok(true);
        }
        Ok(false)
    };
    match step {
        Step::Trim => ask_guest(TRIM_ROUTE, Uncache::FreeMemory).await,
        Step::PageOut => ask_guest(PAGE_OUT_ROUTE, Uncache::Swap).await,
        Step::Balloon => {
            let inflated = inflate(sandboxes, status, link).await;
            sandboxes.run(&status.record, Command::Balloon(0)).await.and(inflated)
        }
        Step::Hibernate => {
            // The wait is here, where it holds up no request to the sandbox.
            let _turn = governor.hibernations.acquire().await;
            let unused = governor.rules().hibernate_after_seconds;
            sandboxes.hibernate(&status.record, Duration::from_secs(unused.into())).await
        }
        Step::Stall => sandboxes.run(&status.record, Command::Stall).await.map(|()| true),
        Step::Spill => {
            // A step that is ahead in the sandbox's queue gives way.
            link.urged.notify_one();
            sandboxes.run(&status.record, Command::Spill).await.map(|()| true)
        }
    }
}

/// What a survey finds to do, whatever the pressure.
pub(super) async fn maintain(
    sandboxes: Arc<Sandboxes>,
    status: Status,
    uncache: bool,
    is_hog: Option<bool>,
) -> Result<()> {
    if let Some(is_hog) = is_hog {
        sandboxes.run(&status.record, Command::SetLowPriority(is_hog)).await?;
    }
    if uncache {
        uncache_for(&sandboxes, &status, Uncache::Layers).await?;
    }
    Ok(())
}

async fn uncache_for(sandboxes: &Sandboxes, status: &Status, what: Uncache) -> Result<()> {
    sandboxes.ask(&status.record, |reply| Request::Uncache(what, reply)).await?.await
}

/// Fills the balloon, for the caller to empty it at once: the host has freed its pages by then, and
/// the guest is not left with less memory than it was promised.
///
/// A guest hands out the pages that it freed last first, so the VM's private size is enough to ask.
async fn inflate(sandboxes: &Sandboxes, status: &Status, link: &Link) -> Result<bool> {
    let unused_mib = async || {
        let metrics =
            guest::metrics(link, &status.record.access_token).await.step("ask the guest")?;
        Result::Ok(mib(metrics.mem_total.saturating_sub(metrics.mem_used)))
    };
    let private = status.meter.and_then(|meter| meter.private_bytes()).map_or(0, mib);
    let (before, start) = (unused_mib().await?, Instant::now());
    let most = before.min(status.record.manifest.machine.memory_mib).saturating_sub(LEFT_MIB);
    let size = (private + private / 4).min(most);
    sandboxes.run(&status.record, Command::Balloon(size)).await?;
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
