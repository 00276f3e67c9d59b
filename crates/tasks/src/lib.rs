//! How a node's work runs: tasks that its close waits for, supervised loops, named locks, and the
//! timers of each operation's stages.

mod locks;
mod stages;
mod steps;
mod tasks;

pub use locks::Locks;
pub use stages::{Stages, time_histogram};
pub use steps::{Faults, STAGE_TARGET, Steps, faults_from_file};
pub use tasks::{Tasks, blocking};
