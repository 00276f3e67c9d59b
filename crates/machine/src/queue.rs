//! Where new VMs wait for memory. Owners take turns, and each owner's starts keep their order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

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
    settling: VecDeque<(Instant, u32)>,
    /// The owner at the front is next.
    lines: VecDeque<(String, VecDeque<oneshot::Sender<Ticket>>)>,
}

/// Memory that is set aside for one VM. Hold it until that has started.
pub struct Ticket {
    state: Arc<Mutex<State>>,
    mib: u32,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        state.starting_mib -= self.mib;
        if self.mib > 0 {
            state.settling.push_back((Instant::now() + SETTLING, self.mib));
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
        Ticket { state: self.state.clone(), mib: state.cost_mib }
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
        while state.settling.pop_front_if(|(until, _)| *until <= now).is_some() {}
        state.lines.retain_mut(|(_, line)| {
            line.retain(|waiter| !waiter.is_closed());
            !line.is_empty()
        });
        let waiting: usize = state.lines.iter().map(|(_, line)| line.len()).sum();
        let settling: u32 = state.settling.iter().map(|&(_, mib)| mib).sum();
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
