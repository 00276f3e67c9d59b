//! How many items of each kind a pool should have.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

/// How long a start counts.
const REMEMBERED: Duration = Duration::from_secs(120);
/// Most images start one to three sandboxes, and a pool would be wasted on them.
const LEAST_STARTS: usize = 4;
/// Starts that come this close together cannot wait for the pool to fill again.
const BURST: Duration = Duration::from_secs(2);
const MOST_KEPT: usize = 4096;

/// Recent starts, oldest first, each with the size of the burst that it ended.
#[derive(Default)]
pub(super) struct Demand(VecDeque<(Instant, usize)>);

impl Demand {
    pub(super) fn note(&mut self, now: Instant) {
        if self.0.len() == MOST_KEPT {
            self.0.pop_front();
        }
        let earlier = self.0.partition_point(|&(at, _)| at + BURST < now);
        self.0.push_back((now, self.0.len() - earlier + 1));
    }

    /// Says whether any start is left.
    pub(super) fn age(&mut self, now: Instant) -> bool {
        while self.0.pop_front_if(|(at, _)| *at + REMEMBERED < now).is_some() {}
        !self.0.is_empty()
    }

    pub(super) fn is_high(&self) -> bool {
        self.0.len() >= LEAST_STARTS
    }

    pub(super) fn wanted(&self) -> usize {
        self.0.iter().map(|&(_, burst)| burst).max().filter(|_| self.is_high()).unwrap_or(0)
    }
}

/// Divides `room` evenly, and gives none more than it wants.
pub(super) fn share(mut room: usize, wanted: &[usize]) -> Vec<usize> {
    let mut order: Vec<_> = (0..wanted.len()).collect();
    order.sort_by_key(|&index| wanted[index]);
    let mut shares = vec![0; wanted.len()];
    for (served, index) in order.into_iter().enumerate() {
        shares[index] = wanted[index].min(room / (wanted.len() - served));
        room -= shares[index];
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_largest_recent_burst_of_a_template_in_demand() {
        let (mut demand, start) = (Demand::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        let wanted = [0, 0, 1, 10, 20, 30, 40].map(|second| {
            demand.note(at(second));
            demand.wanted()
        });
        assert_eq!(wanted, [0, 0, 0, 3, 3, 3, 3]);
        let later = [125, 135, 165].map(|second| (demand.age(at(second)), demand.wanted()));
        assert_eq!(later, [(true, 1), (true, 0), (false, 0)]);
    }

    #[test]
    fn a_large_demand_gets_what_small_ones_leave() {
        assert_eq!(share(8, &[50, 0, 1, 9]), [4, 0, 1, 3]);
        assert_eq!(share(8, &[2, 3]), [2, 3]);
        assert_eq!(share(1, &[2, 3]), [0, 1]);
    }
}
