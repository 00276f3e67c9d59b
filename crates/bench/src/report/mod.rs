//! What a run found.

mod html;
mod text;

use coppice_model::Manifest;
use coppice_orchestrator::Node;
use coppice_protocol::watching::{Percentiles, Stage};
use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Report {
    engine: String,
    engine_version: String,
    block: String,
    host_cpus: usize,
    host_cpu_model: String,
    host_kernel: String,
    /// Guests, or the host too, run on an emulated CPU: read only the ratios.
    emulated: bool,
    guest_cpus: u32,
    guest_memory_mib: u32,
    rounds: u32,
    measures: Vec<Measure>,
    skipped: Vec<String>,
}

#[derive(Serialize)]
pub(crate) struct Measure {
    name: &'static str,
    unit: &'static str,
    coppice: Samples,
    /// What it is held against: the bare engine, unless the name says otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    baseline: Option<Baseline>,
    /// The most, or the least, that the median may be, in `unit`.
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    met: Option<bool>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    stages: Vec<Stage>,
}

#[derive(Serialize)]
struct Baseline {
    name: &'static str,
    #[serde(flatten)]
    samples: Samples,
    /// Coppice's median over this one.
    ratio: f64,
}

#[derive(Serialize)]
struct Samples {
    median: f64,
    min: f64,
    max: f64,
    #[serde(flatten)]
    percentiles: Percentiles,
    samples: Vec<f64>,
}

/// The milliseconds of each operation's stages, in the order in which they first came.
#[derive(Default)]
pub(crate) struct Stages(pub(crate) Vec<([&'static str; 2], Vec<f64>)>);

impl Stages {
    pub(crate) fn add(&mut self, more: Vec<([&'static str; 2], Vec<f64>)>) {
        for (name, ms) in more {
            match self.0.iter_mut().find(|(known, _)| *known == name) {
                Some((_, known)) => known.extend(ms),
                None => self.0.push((name, ms)),
            }
        }
    }
}

/// Columns of samples, from rows of them.
pub(crate) fn columns<const N: usize>(rows: &[[f64; N]]) -> [Vec<f64>; N] {
    std::array::from_fn(|column| rows.iter().map(|row| row[column]).collect())
}

pub(crate) fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let at = |index| sorted.get(index).copied().unwrap_or(f64::NAN);
    f64::midpoint(at(sorted.len() / 2), at(sorted.len().saturating_sub(1) / 2))
}

fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}

impl Samples {
    fn of(samples: &[f64]) -> Self {
        let fold =
            |pick: fn(f64, f64) -> f64| rounded(samples.iter().copied().fold(f64::NAN, pick));
        Self {
            median: rounded(median(samples)),
            min: fold(f64::min),
            max: fold(f64::max),
            percentiles: Percentiles::of(samples.iter().copied()),
            samples: samples.iter().copied().map(rounded).collect(),
        }
    }
}

impl Measure {
    pub(crate) fn against(&mut self, name: &'static str, samples: &[f64]) -> &mut Self {
        let ratio = rounded(self.coppice.median / median(samples));
        self.baseline = Some(Baseline { name, samples: Samples::of(samples), ratio });
        self
    }

    pub(crate) fn at_most(&mut self, limit: f64) {
        (self.limit, self.met) = (Some(rounded(limit)), Some(self.coppice.median <= limit));
    }

    pub(crate) fn staged(&mut self, stages: &Stages) -> &mut Self {
        let stage = |([operation, stage], ms): &([&str; 2], Vec<f64>)| Stage {
            operation: (*operation).to_owned(),
            stage: (*stage).to_owned(),
            count: ms.len() as u64,
            ms: Percentiles::of(ms.iter().copied()),
        };
        self.stages = stages.0.iter().map(stage).collect();
        self
    }

    pub(crate) fn at_least(&mut self, limit: f64) {
        (self.limit, self.met) = (Some(rounded(limit)), Some(self.coppice.median >= limit));
    }

    /// Sets the limit to a multiple of the baseline's median.
    pub(crate) fn within(&mut self, factor: f64) {
        self.at_most(factor * self.baseline.as_ref().map_or(f64::NAN, |b| b.samples.median));
    }
}

impl Report {
    pub(crate) fn new(rounds: u32) -> Self {
        let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
        Self {
            host_cpu_model: model.to_owned(),
            host_kernel: rustix::system::uname().release().to_string_lossy().into(),
            emulated: model.contains("QEMU"),
            host_cpus: std::thread::available_parallelism().map_or(1, usize::from),
            rounds,
            ..Self::default()
        }
    }

    /// Notes what the first node to be measured runs on.
    pub(crate) fn describe(&mut self, node: &Node, template: &Manifest) {
        if self.engine.is_empty() {
            self.emulated |= node.config.engine == coppice_vmm::EngineKind::Qemu;
            self.engine = node.config.engine.to_string();
            self.engine_version.clone_from(&node.hypervisor.launcher.host.runtime.engine_version);
            self.block = node.config.block.to_string();
            (self.guest_cpus, self.guest_memory_mib) =
                (template.machine.cpus, template.machine.memory_mib);
        }
    }

    pub(crate) fn skip(&mut self, what: String) {
        self.skipped.push(what);
    }

    pub(crate) fn add(
        &mut self,
        name: &'static str,
        unit: &'static str,
        samples: &[f64],
    ) -> &mut Measure {
        let coppice = Samples::of(samples);
        self.measures.push_mut(Measure {
            name,
            unit,
            coppice,
            baseline: None,
            limit: None,
            met: None,
            stages: Vec::new(),
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_median_of_an_even_count_lies_between_two() {
        assert_eq!(
            (super::median(&[9.0, 1.0, 2.0]), super::median(&[4.0, 1.0, 9.0, 2.0])),
            (2.0, 3.0)
        );
    }
}
