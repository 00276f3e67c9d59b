//! A report for a terminal.

use std::fmt;

use coppice_protocol::watching::{Percentiles, Stage};

use super::{Baseline, Measure, Report};

impl Report {
    pub(super) fn setting(&self) -> String {
        let Self { engine, engine_version, block, guest_cpus, guest_memory_mib, .. } = self;
        let Self { host_cpus, host_cpu_model, host_kernel, .. } = self;
        let warning =
            if self.emulated { "\nMeasured in emulation: read only the ratios." } else { "" };
        format!(
            "Host: {host_cpus} x {host_cpu_model}, Linux {host_kernel}\n\
             Engine: {engine} {engine_version}, {block}; guests of {guest_cpus} vCPUs and \
             {guest_memory_mib} MiB{warning}"
        )
    }
}

impl Measure {
    /// How its median stands against its baseline's and its limit.
    pub(super) fn verdict(&self) -> String {
        let against = self.baseline.iter().map(|Baseline { name, samples, ratio }| {
            format!("{ratio:.2}x {name} ({:.2})", samples.median)
        });
        let limit = self
            .limit
            .zip(self.met)
            .map(|(limit, met)| format!("limit {limit:.2} {}", if met { "met" } else { "MISSED" }));
        against.chain(limit).collect::<Vec<_>>().join("; ")
    }
}

fn row(Percentiles { p50, p95, p99 }: Percentiles) -> String {
    format!("{p50:10.2}{p95:10.2}{p99:10.2}")
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n\n{:36}{:>10}{:>10}{:>10}", self.setting(), "", "p50", "p95", "p99")?;
        for measure in &self.measures {
            let Measure { name, unit, coppice, stages, .. } = measure;
            write!(f, "\n{name:36}{} {unit:5} {}", row(coppice.percentiles), measure.verdict())?;
            for Stage { operation, stage, ms, .. } in stages {
                write!(f, "\n    {:32}{} ms", format!("{operation}: {stage}"), row(*ms))?;
            }
        }
        self.skipped.iter().try_for_each(|what| write!(f, "\nskipped: {what}"))
    }
}
