//! How long the stages of operations have taken.

use std::collections::VecDeque;
use std::time::Duration;

use coppice_protocol::watching::{Percentiles, Stage};
use parking_lot::Mutex;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

const KEPT: usize = 1000;

type Labels = [(&'static str, &'static str); 2];

pub struct Stages {
    /// In seconds, since the node started.
    pub histograms: Family<Labels, Histogram>,
    /// In the order in which they first came.
    recent: Mutex<Vec<Recent>>,
}

#[derive(Clone)]
pub struct Recent {
    /// The operation and the stage.
    pub name: [&'static str; 2],
    pub count: u64,
    /// The latest times, newest first.
    pub ms: VecDeque<f64>,
}

/// For durations in seconds: from 0.25 ms to about a minute.
pub fn time_histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.000_25, 2.0, 19))
}

impl Default for Stages {
    fn default() -> Self {
        Self { histograms: Family::new_with_constructor(time_histogram), recent: Mutex::default() }
    }
}

impl Stages {
    pub(crate) fn add(&self, operation: &'static str, stage: &'static str, time: Duration) {
        let (name, seconds) = ([operation, stage], time.as_secs_f64());
        self.histograms
            .get_or_create(&[("operation", operation), ("stage", stage)])
            .observe(seconds);
        let mut all = self.recent.lock();
        let recent = match all.iter().position(|it| it.name == name) {
            Some(index) => &mut all[index],
            None => all.push_mut(Recent { name, count: 0, ms: VecDeque::new() }),
        };
        recent.count += 1;
        recent.ms.truncate(KEPT - 1);
        recent.ms.push_front(seconds * 1e3);
    }

    pub fn recent(&self) -> Vec<Recent> {
        self.recent.lock().clone()
    }

    pub fn summary(&self) -> Vec<Stage> {
        let stages =
            self.recent().into_iter().map(|Recent { name: [operation, stage], count, ms }| Stage {
                operation: operation.to_owned(),
                stage: stage.to_owned(),
                count,
                ms: Percentiles::of(ms),
            });
        stages.collect()
    }
}
