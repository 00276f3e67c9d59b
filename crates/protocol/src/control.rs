//! What a node and the envd of its guests say to each other: HTTP/1.1 on [`PORT`].
//!
//! Snapshots keep the envd they were made with, so a node must speak every version that was
//! released. Within a version fields and routes may be added. envd ignores fields that it does
//! not know, and answers 404 to such routes.
//!
//! envd accepts connections to this port from [`GATEWAY`] alone, which shuts out unprivileged
//! guest code, and the proxy never connects to it.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::container::{Main, Status};

/// The version that the routes below belong to.
pub const VERSION: u32 = 1;
/// The guest port of the control routes.
pub const PORT: u16 = 983;

/// Every guest has this address, inside its own network namespace.
pub const GUEST: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 2);
/// The host's end of the tap device: the guest's router and name server.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 1);
/// The prefix length of the link between the two.
pub const PREFIX_LEN: u8 = 30;
pub const GUEST_MAC: [u8; 6] = [0x02, 0xc0, 0x99, 0x1c, 0xe0, 0x02];
pub const GATEWAY_MAC: [u8; 6] = [0x02, 0xc0, 0x99, 0x1c, 0xe0, 0x01];

/// `POST` an [`Init`]; 200 with one [`Event`] a line, without end. Sent after every boot and
/// restore, before any client is let in.
pub const INIT_ROUTE: &str = "/v1/init";
/// `GET`; that stream again, for a node that has restarted.
pub const EVENTS_ROUTE: &str = "/v1/events";
/// `<route>/<index of a mount>/<path|dir|file>`: E2B's volume content routes.
pub const VOLUME_ROUTE: &str = "/v1/volume";
/// `PATH`, unless the image sets one.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Where builds put the tools that an image lacks. It ends `PATH` if it exists.
pub const TOOLKIT: &str = "/usr/lib/coppice/bin";
/// Where bash, BusyBox and its applets are in every guest.
pub const TOOLS: &str = "/.coppice/bin";
/// `POST`; 204 once everything written to the guest's file systems has been sent to the disk. A
/// hung mount that is on none of the guest's disks delays that by a few seconds at most.
pub const SYNC_ROUTE: &str = "/v1/sync";
/// `POST`; like [`SYNC_ROUTE`], but 409 if the guest has any process besides envd and a
/// main process that only keeps its container alive.
pub const REST_ROUTE: &str = "/v1/rest";
/// `POST`; 204 once the guest has dropped the file cache that no process maps, or 409 if it is busy.
pub const TRIM_ROUTE: &str = "/v1/trim";
/// `POST`; like [`TRIM_ROUTE`], after its processes' coldest memory has gone to swap files.
pub const PAGE_OUT_ROUTE: &str = "/v1/page-out";
/// `POST`, before a capture that may be restored more than once; 204 once envd has found the
/// OpenSSL generators of the guest's programs. Each later [`Init`] makes those take a new seed.
pub const PREPARE_CLONE_ROUTE: &str = "/v1/prepare-clone";
/// `POST` the wall clock, as in [`Init::now_nanos`]; 204.
pub const CLOCK_ROUTE: &str = "/v1/clock";
/// `POST` a list of addresses, each with the length of its prefix; 204 once the guest has those
/// beside [`GUEST`]. An [`Init`] takes them away.
pub const ADDRESSES_ROUTE: &str = "/v1/addresses";
/// `POST` a [`Trust`], or `null` for none; 204 once it is in force, as after an [`Init`] with it.
pub const TRUST_ROUTE: &str = "/v1/trust";
/// In the answer to an [`Init`], from an envd that knows [`Init::trust`].
pub const TRUST_HEADER: &str = "x-coppice-trust";
/// `POST`, to a generic guest; 200 with a port that takes one connection, for a [`crate::diff::Job`].
pub const DIFF_ROUTE: &str = "/v1/diff";
/// `POST` a tar, which may have deletions; 204 once the root disk has it. No link is followed.
pub const CARRY_ROUTE: &str = "/v1/carry";
/// `GET <route>/<port>` with `Upgrade: tcp`; 101 and then a byte stream to that port on the
/// guest's loopback (IPv4, else IPv6), or 502 if nothing listens there.
pub const DIAL_ROUTE: &str = "/v1/dial";

/// A guest's identity. Taking one drops every connection made before it, since those belong to
/// the VM that the snapshot was captured from.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Init {
    /// Also the host name. A guest whose ID changes gets a new boot ID.
    pub sandbox_id: String,
    pub access_token: String,
    /// The wall clock, in nanoseconds since the Unix epoch.
    pub now_nanos: u64,
    /// Fresh randomness for the kernel's generator.
    pub entropy: [u8; 32],
    /// The sandbox-wide variables. They replace the earlier set.
    pub env: BTreeMap<String, String>,
    /// Who runs what names no user, in the forms of an image's `USER`: `name`, `uid`,
    /// `name:group` or `uid:gid`. `user` if absent.
    pub user: Option<String>,
    /// Where commands start. It is made if missing. The user's home if absent.
    pub workdir: Option<String>,
    /// One for each spare drive that has a disk behind it, in their order.
    pub mounts: Vec<Mount>,
    /// Commands are steps of a build: when one ends, so does every other process.
    pub building: bool,
    /// Leaves out the account `user`, whose name or number a Dockerfile may want for itself.
    pub adds_no_user: bool,
    /// Only the clock, the randomness and the token are taken. envd mounts the root disk for the first
    /// identity that lacks this, so until then the disk's content may be replaced.
    pub stays_generic: bool,
    /// A program that runs as the main process from the boot on, and again whenever it ends.
    pub init: Option<String>,
    pub container: Option<Container>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trust: Option<Trust>,
}

/// What a guest must accept when its HTTPS passes the egress gateway.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trust {
    /// The gateway's CA, in PEM.
    pub certificate: String,
    /// apt's indexes are those of an earlier date, and so may have expired.
    pub has_old_indexes: bool,
}

/// Makes the guest a container, whose commands get Docker's variables and no others.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub main: Main,
    /// As the node last knew it. envd goes on from this after a boot.
    pub status: Status,
    /// It has only copies of its volumes, so it may be looked at but not started.
    pub lacks_volumes: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub path: String,
    pub read_only: bool,
}

/// What envd reports. The guest's root can forge these, so they say nothing about the host.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Event {
    Started { pid: u32, command: String, user: String },
    Ended { pid: u32, code: i32, status: String, millis: u64, late: bool },
    OomKill { count: u32 },
    DiskFull,
    Metrics(crate::envd::Metrics),
    Container(Box<Status>),
}
