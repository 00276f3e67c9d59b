//! What to measure, and how much of it.

use std::fmt;
use std::path::Path;

use clap::ValueEnum;

#[derive(clap::Args)]
pub struct Options {
    /// Samples of each measure
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub(crate) rounds: u32,
    /// The groups of measures to take [default: all whose programs are installed]
    #[arg(long, value_name = "GROUP", value_delimiter = ',')]
    pub(crate) only: Vec<Group>,
    /// How many idle sandboxes memory is averaged over
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) sandboxes: u32,
    /// How many work before they idle, for `sharing` and `overcommit`
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) working: u32,
    /// How many idle, for `cpu`, `crowd` and `docker`
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) idle: u32,
    /// How many stand-ins are alive in `own`
    #[arg(long, value_name = "N", default_value_t = 2000, value_parser = clap::value_parser!(u32).range(40..))]
    pub(crate) alive: u32,
    /// How many hibernate
    #[arg(long, value_name = "N", default_value_t = 2000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub(crate) hibernated: u32,
    /// The size of the image in `images`
    #[arg(long, value_name = "MIB", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(256..=65_536))]
    pub(crate) image_mib: u32,
    /// How many templates the large catalog has
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) templates: u32,
    /// How many nodes `cluster` simulates
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub(crate) nodes: u32,
    /// How many sandboxes it places on them
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(100..))]
    pub(crate) placements: u32,
    /// The late generation that is compared with the first
    #[arg(long, value_name = "N", default_value_t = 200)]
    pub(crate) generations: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Group {
    /// Create, pause, resume, fork of 100 and idle memory, as other platforms publish them
    Headline,
    /// Create, first command, next command, with the pool off
    Create,
    /// The same from the pool
    Pool,
    /// Create and first command of an image that has been converted and never started, pool off
    FirstStart,
    /// The same when a generic guest is warm
    FirstStartPool,
    /// Containers through Docker's API, beside sandboxes: a start, an exec, and idle memory
    Docker,
    /// The node's own cost, with a stand-in for the VMM that runs no guest
    Own,
    /// 50 creates and commands at once
    Burst,
    /// Resume and a command, 1 and 10 at once
    Resume,
    /// Create, list and kill with ten times as many sandboxes present
    Crowd,
    /// A command through the proxy, and straight to envd
    Proxy,
    /// The proxy's requests and bytes a second, beside nginx's
    Nginx,
    /// crun and runsc on the same root file system
    Runtimes,
    /// A group of rollouts, forked and fresh
    Rollouts,
    /// List and carry 100 changed files of an image of 100,000, with the pool off
    Changes,
    /// The same from the pool
    ChangesPool,
    /// An episode that keeps its turns, and their size
    Turns,
    /// Downloads through the egress gateway, and their replay
    Egress,
    /// A create with a recording
    EgressCreate,
    /// Host memory for each idle sandbox
    Memory,
    /// The same when each has another image
    ImageMemory,
    /// Pause, resume and the size of a snapshot
    Pause,
    /// Fork of 1 and of 16
    Fork,
    /// Pause and resume after many of them
    Generations,
    /// Pause after 1 GiB was written
    Written,
    /// Host memory when many have read one file
    Sharing,
    /// Allocated over used memory, after work and a rest
    Overcommit,
    /// The memory of an agent that waits for a model, under pressure
    Agent,
    /// Host memory for each hibernated sandbox
    Hibernation,
    /// Host CPU and wake-ups of idle sandboxes
    Cpu,
    /// A command beside a guest that saturates CPU and disk
    Neighbour,
    /// An empty node starts a converted image, and a plain one
    Images,
    /// An empty node restores a template from S3
    Restore,
    /// The stored bytes of images on one base
    Base,
    /// Images worth ten times the cache
    Cache,
    /// A million templates
    Catalog,
    /// The disk from inside a guest: fio, tar and pip
    GuestDisk,
    /// The block path, with fio
    Blocks,
    /// A real gateway and PostgreSQL, with simulated nodes
    Cluster,
}

impl Options {
    pub(crate) fn groups(&self) -> impl Iterator<Item = Group> {
        let is_asked = |group| self.only.is_empty() || self.only.contains(&group);
        // The headline's idle memory is measured with the pools off.
        let all = Group::value_variants().iter().copied();
        all.filter(move |&it| is_asked(it) || it == Group::Memory && is_asked(Group::Headline))
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

impl Group {
    /// Whether its node keeps warm VMs and spares, as one does by default.
    pub(crate) fn has_pools(self) -> bool {
        matches!(
            self,
            Self::Headline
                | Self::Pool
                | Self::FirstStartPool
                | Self::Burst
                | Self::Resume
                | Self::ChangesPool
                | Self::Egress
                | Self::EgressCreate
        )
    }

    /// The first program that it needs and that is not installed.
    pub(crate) fn lacks(self) -> Option<&'static str> {
        let needed: &[_] = match self {
            Self::Own => return (!Path::new("/dev/kvm").exists()).then_some("/dev/kvm"),
            Self::FirstStart
            | Self::FirstStartPool
            | Self::ImageMemory
            | Self::Docker
            | Self::Changes
            | Self::ChangesPool => &["docker-registry"],
            Self::Images => &["docker-registry", "skopeo", "umoci"],
            Self::Restore | Self::Base | Self::Cache => {
                &["docker-registry", "skopeo", "umoci", "minio"]
            }
            Self::Nginx => &["nginx", "wrk", "ip"],
            Self::Egress => &["nginx"],
            Self::GuestDisk => &["fio"],
            Self::Blocks => &["fio", "qemu-img", "qemu-storage-daemon"],
            Self::Cluster => {
                return crate::cluster::postgres::programs().is_none().then_some("initdb");
            }
            _ => &[],
        };
        needed.iter().copied().find(|name| coppice_vmm::find_program(name).is_none())
    }
}
