//! Where new VMs wait for memory. Owners take turns, and each owner's starts keep their order.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use crate::link::Link;

/// After this long, a survey has seen a new VM.
const SETTLING: Duration = Duration::from_secs(6);

pub struct MemoryQueue {
    state: Arc<Mutex<State>>,
    /// Told when a start has to wait.
    pub asked: Notify,
}

#[derive(Default)]
struct State {
    /// How many more may start before the next [`MemoryQueue::allow`], and what each reserves.
    starts: u32,
    cost_mib: u32,
    starting_mib: u32,
    settling: Vec<Settling>,
    /// The owner at the front is next.
    lines: VecDeque<(String, VecDeque<oneshot::Sender<Ticket>>)>,
}

/// Memory that stays set aside for a VM which has started, until a survey has seen it or it ends.
struct Settling {
    until: Instant,
    mib: u32,
    vm: Option<Weak<Link>>,
}

/// Memory that is set aside for one VM. Hold it until that has started.
pub struct Ticket {
    state: Arc<Mutex<State>>,
    mib: u32,
    vm: OnceLock<Weak<Link>>,
}

impl Ticket {
    /// Names the VM that it was for, so that its memory is free again as soon as that ends.
    pub fn used_by(&self, vm: &Arc<Link>) {
        self.vm.get_or_init(|| Arc::downgrade(vm));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        state.starting_mib -= self.mib;
        if self.mib > 0 {
            let (until, mib, vm) = (Instant::now() + SETTLING, self.mib, self.vm.take());
            state.settling.push(Settling { until, mib, vm });
        }
    }
}

impl MemoryQueue {
    /// It lets all start until it is told otherwise.
    pub(crate) fn new() -> Self {
        let state = State { starts: u32::MAX, ..State::default() };
        Self { state: Arc::new(state.into()), asked: Notify::new() }
    }

    fn ticket(&self, state: &mut State) -> Ticket {
        state.starts = state.starts.saturating_sub(1);
        state.starting_mib += state.cost_mib;
        Ticket { state: self.state.clone(), mib: state.cost_mib, vm: OnceLock::new() }
    }

    pub(crate) fn is_clear(&self) -> bool {
        let state = self.state.lock();
        state.starts > 0 && state.lines.is_empty()
    }

    /// For a sandbox that counts as running already.
    pub fn force(&self) -> Ticket {
        self.ticket(&mut self.state.lock())
    }

    /// `None` if there is no room by `deadline`.
    pub async fn enter(&self, owner: &str, deadline: Instant) -> Option<Ticket> {
        let (sender, turn) = oneshot::channel();
        {
            let mut state = self.state.lock();
            if state.starts > 0 && state.lines.is_empty() {
                return Some(self.ticket(&mut state));
            }
            match state.lines.iter_mut().find(|(name, _)| name == owner) {
                Some((_, line)) => line.push_back(sender),
                None => state.lines.push_back((owner.to_owned(), [sender].into())),
            }
        }
        self.asked.notify_one();
        tokio::time::timeout_at(deadline, turn).await.ok()?.ok()
    }

    /// The MiB that are set aside, and how many starts wait.
    pub fn demand(&self) -> (u32, u32) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let has_ended = |vm: &Weak<Link>| vm.upgrade().is_none_or(|link| link.has_ended());
        state.settling.retain(|it| it.until > now && !it.vm.as_ref().is_some_and(has_ended));
        state.lines.retain_mut(|(_, line)| {
            line.retain(|waiter| !waiter.is_closed());
            !line.is_empty()
        });
        let waiting: usize = state.lines.iter().map(|(_, line)| line.len()).sum();
        let settling: u32 = state.settling.iter().map(|it| it.mib).sum();
        (state.starting_mib + settling, waiting.try_into().unwrap_or(u32::MAX))
    }

    pub fn allow(&self, starts: u32, cost_mib: u32) {
        let (mut state, mut granted) = (self.state.lock(), Vec::new());
        (state.starts, state.cost_mib) = (starts, cost_mib);
        while state.starts > 0
            && let Some((owner, mut line)) = state.lines.pop_front()
        {
            granted.extend(line.pop_front().map(|waiter| (waiter, self.ticket(&mut state))));
            if !line.is_empty() {
                state.lines.push_back((owner, line));
            }
        }
        // A ticket that nobody waits for any more takes the lock to drop.
        drop(state);
        granted.into_iter().for_each(|(waiter, ticket)| drop(waiter.send(ticket)));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn owners_take_turns_and_those_who_left_are_passed_over() {
        let (queue, never) = (MemoryQueue::new(), Instant::now() + Duration::from_secs(3600));
        queue.allow(0, 10);
        let ask = |name: &'static str| {
            let mut turn = Box::pin(queue.enter(&name[..1], never));
            assert!((&mut turn).now_or_never().is_none());
            (name, turn)
        };
        let mut asked = Vec::from(["a1", "a2", "a3", "a4", "b1", "b2"].map(ask));
        drop(asked.remove(1));
        assert_eq!(queue.demand(), (0, 5));
        let mut order = Vec::new();
        for _ in 0..5 {
            queue.allow(1, 10);
            let served = asked.extract_if(.., |(_, turn)| turn.now_or_never().flatten().is_some());
            order.extend(served.map(|(name, _)| name));
        }
        assert_eq!((order, queue.demand()), (vec!["a1", "b1", "a3", "b2", "a4"], (50, 0)));
        assert!(queue.enter("a", Instant::now()).await.is_none());
    }
}
