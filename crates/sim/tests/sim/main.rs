//! A simulation: the real orchestrator, library, store, catalog and cluster logic run over a fake
//! machine and a paused clock, through seeded histories of requests and faults.
//!
//! Each history has a process of its own, so that its seed alone decides it. `docs/testing.md` says
//! what is real, what is checked, and how to replay a failure.

#![allow(clippy::unwrap_used, reason = "a panic is how a history fails")]

mod catalog;
mod checks;
mod client;
mod determinism;
mod guest;
mod history;
mod machine;
mod model;
mod peers;
mod world;

use std::process::{Command, ExitCode, Output};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use clap::{Parser, value_parser};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[derive(Parser)]
struct Options {
    /// Replay the history with this seed, and show its log
    #[arg(long, conflicts_with_all = ["count", "from"])]
    seed: Option<u64>,
    /// How many histories to run
    #[arg(long, default_value_t = 200, value_parser = value_parser!(u32).range(1..))]
    count: u32,
    /// The seed of the first
    #[arg(long, default_value_t = 0)]
    from: u32,
    /// With --seed, show nothing but a failure
    #[arg(long)]
    quiet: bool,
}

fn main() -> ExitCode {
    let Options { seed, count, from, quiet } = Options::parse();
    if let Some(seed) = seed {
        history::run(seed, quiet);
        return ExitCode::SUCCESS;
    }
    let (from, count) = (u64::from(from), u64::from(count));
    let (began, next, failures) = (Instant::now(), AtomicU64::new(from), AtomicU64::new(0));
    let work = |core| {
        // A history's threads take turns, which costs the least on one core. It inherits this.
        let mut only = CpuSet::new();
        only.set(core);
        sched_setaffinity(None, &only).unwrap();
        while let seed = next.fetch_add(1, Relaxed)
            && seed < from + count
        {
            let Output { status, stderr, .. } = spawn(seed, &["--quiet"]);
            if !status.success() {
                failures.fetch_add(1, Relaxed);
                let why = String::from_utf8_lossy(&stderr);
                println!("seed {seed} failed ({status}): {}", why.trim());
                println!("    replay it with: make test-sim ARGS='--seed {seed}'");
            }
        }
    };
    let allowed = sched_getaffinity(None).unwrap();
    let cores = (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core));
    std::thread::scope(|scope| cores.for_each(|core| drop(scope.spawn(move || work(core)))));
    let (seconds, failures) = (began.elapsed().as_secs_f64(), failures.into_inner());
    let rate = count as f64 * 60.0 / seconds;
    println!(
        "simulation: {count} histories in {seconds:.1} s, {rate:.0} a minute, {failures} failed"
    );
    for seed in from..from + count.min(8) {
        let [first, second] = [(); 2].map(|()| spawn(seed, &[]).stdout);
        assert!(!first.is_empty() && first == second, "seed {seed} does not replay the same");
    }
    if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn spawn(seed: u64, more: &[&str]) -> Output {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--seed", &seed.to_string()]).args(more).output().unwrap()
}
