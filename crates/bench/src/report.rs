//! What a run found.

use std::fmt;

use coppice_orchestrator::{Manifest, Node};
use serde::Serialize;

#[derive(Serialize)]
pub struct Report {
    engine: String,
    engine_version: String,
    block: String,
    host_cpus: usize,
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
        Self { median: rounded(median(samples)), min: fold(f64::min), max: fold(f64::max) }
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

    pub(crate) fn at_least(&mut self, limit: f64) {
        (self.limit, self.met) = (Some(rounded(limit)), Some(self.coppice.median >= limit));
    }

    /// Sets the limit to a multiple of the baseline's median.
    pub(crate) fn within(&mut self, factor: f64) {
        self.at_most(factor * self.baseline.as_ref().map_or(f64::NAN, |b| b.samples.median));
    }
}

impl Report {
    pub(crate) fn new(node: &Node, template: &Manifest, rounds: u32) -> Self {
        Self {
            engine: node.config.engine.to_string(),
            engine_version: node.host.engine_version().to_owned(),
            block: node.config.block.to_string(),
            host_cpus: std::thread::available_parallelism().map_or(1, usize::from),
            guest_cpus: template.machine.cpus,
            guest_memory_mib: template.machine.memory_mib,
            rounds,
            measures: Vec::new(),
            skipped: Vec::new(),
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
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { engine, engine_version, block, guest_cpus, guest_memory_mib, .. } = self;
        write!(
            f,
            "{engine} {engine_version}, {block}, {guest_cpus} vCPUs, {guest_memory_mib} MiB: medians"
        )?;
        for Measure { name, unit, coppice, baseline, limit, met } in &self.measures {
            write!(f, "\n{name:34}{:9.1} {unit:3}", coppice.median)?;
            if let Some((limit, met)) = limit.zip(*met) {
                write!(f, "  limit {limit:7.1} {:6}", if met { "met" } else { "MISSED" })?;
            } else {
                write!(f, "{:22}", "")?;
            }
            if let Some(Baseline { name, samples, ratio }) = baseline {
                write!(f, "  {ratio:.2}x {name} ({:.1} {unit})", samples.median)?;
            }
        }
        self.skipped.iter().try_for_each(|what| write!(f, "\nskipped: {what}"))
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
