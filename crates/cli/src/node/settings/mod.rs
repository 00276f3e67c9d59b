//! A node's settings. Each is declared once, here: its flag, its variable, its key in the file (the
//! field's name), its help and its default.
//!
//! clap merges them: a flag outranks a variable, which outranks the file, which outranks the default.

mod config;
mod file;
mod values;

pub use file::with_file_defaults;
pub use values::CatalogPlace;

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;

use clap::ValueHint::AnyPath;
use coppice_egress::AptSnapshot;
use coppice_image::Mirror;
use coppice_model::Size;
use coppice_net::{DEFAULT_CONNECTIONS, Opening, Range, Subnet};
use coppice_protocol::memory::Hibernate;
use coppice_store::Location;
use coppice_vmm::{Baseline, Cgroups};

use self::values::{Advertised, Bytes, CgroupPath, SizeClass, Switch};
use super::choice::{Block, Engine};
use crate::DEFAULT_DATA_DIR;
use crate::values::seconds;

const LEASE_SECONDS: u32 = 20;
const LOST_SECONDS: u32 = 120;

/// The settings that a gateway has too.
#[derive(clap::Args)]
pub struct FrontSettings {
    /// The address of the API and the proxy
    #[arg(long, env = "COPPICE_LISTEN", value_name = "IP:PORT")]
    #[arg(default_value = "127.0.0.1:8000")]
    pub listen: SocketAddr,
    /// An address that serves the same with TLS and HTTP/2
    #[arg(long, env = "COPPICE_TLS_LISTEN", value_name = "IP:PORT")]
    pub tls_listen: Option<SocketAddr>,
    /// Its certificate chain, in PEM [default: from a CA that the node makes]
    #[arg(long, env = "COPPICE_TLS_CERT", value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, env = "COPPICE_TLS_KEY", value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// A cluster's postgres:// URL, or a file to take over from another node [default: the last file used]
    #[arg(long, env = "COPPICE_CATALOG", value_name = "URL|FILE", hide_env_values = true)]
    #[arg(value_hint = AnyPath)]
    pub catalog: Option<CatalogPlace>,
}

#[derive(clap::Args)]
pub struct Settings {
    /// A TOML file of these settings, named like the flags: data_dir = "/srv/coppice"
    #[arg(long, env = "COPPICE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the node keeps everything
    #[arg(long, env = "COPPICE_DATA_DIR", value_name = "DIR")]
    #[arg(default_value = DEFAULT_DATA_DIR)]
    pub data_dir: PathBuf,
    #[command(flatten)]
    pub front: FrontSettings,
    /// What runs the VMs
    #[arg(long, env = "COPPICE_ENGINE", ignore_case = true, default_value = "auto")]
    pub engine: Engine,
    /// How disks reach the VMs
    #[arg(long, env = "COPPICE_BLOCK", ignore_case = true, default_value = "auto")]
    pub block: Block,
    // These three stay `None` unless they are given, so that setup keeps the size that `base` has.
    #[arg(long, env = "COPPICE_CPUS", value_name = "N")]
    #[arg(help = format!("The vCPUs of new templates [default: {}]", Size::DEFAULT.cpus))]
    cpus: Option<u32>,
    #[arg(long, env = "COPPICE_MEMORY", value_name = "MIB")]
    #[arg(help = format!("The memory of new templates [default: {}]", Size::DEFAULT.memory_mib))]
    memory: Option<u32>,
    #[arg(long, env = "COPPICE_DISK", value_name = "MIB")]
    #[arg(help = format!(
        "The free disk space of new templates [default: {}]", Size::DEFAULT.disk_mib
    ))]
    disk: Option<u64>,
    /// Name servers for guests' queries [default: those of /etc/resolv.conf]
    #[arg(long, env = "COPPICE_DNS", value_name = "IP[:PORT]", value_delimiter = ',')]
    #[arg(value_parser = coppice_net::parse_resolver)]
    dns: Vec<SocketAddr>,
    /// A private range that this host does not use, for links to sandboxes
    #[arg(long, env = "COPPICE_SUBNET", value_name = "CIDR")]
    #[arg(default_value_t = Subnet::DEFAULT)]
    subnet: Subnet,
    /// Private ranges or HOST:PORTs that sandboxes may reach if their own policy allows it
    #[arg(long, env = "COPPICE_OPEN", value_name = "TARGET", value_delimiter = ',')]
    open: Vec<Opening>,
    /// Private ranges or HOST:PORTs that sandboxes may reach under any policy, "no internet" too
    #[arg(long, env = "COPPICE_ALWAYS_OPEN", value_name = "TARGET", value_delimiter = ',')]
    always_open: Vec<Opening>,
    /// More ranges that sandboxes may not reach, such as a cluster's pods and Services
    #[arg(long, env = "COPPICE_CLOSE", value_name = "CIDR", value_delimiter = ',')]
    close: Vec<Range>,
    /// How many connections to other hosts a sandbox may have open
    #[arg(long, env = "COPPICE_CONNECTION_LIMIT", value_name = "N")]
    #[arg(default_value_t = DEFAULT_CONNECTIONS)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=65_535))]
    connection_limit: u32,
    /// Certificates of private CAs that the egress gateway trusts for upstream servers, in PEM
    #[arg(long, env = "COPPICE_EGRESS_CA", value_name = "FILE", value_delimiter = ',')]
    egress_ca: Vec<PathBuf>,
    /// For coppice.as-of, an apt archive and the URL of its snapshots, with {date} in it
    #[arg(long, env = "COPPICE_APT_SNAPSHOT", value_name = "HOST/PATH=URL", value_delimiter = ',')]
    apt_snapshot: Vec<AptSnapshot>,
    /// What sandboxes' host names end in [default with TLS: coppice.localhost]
    #[arg(long, env = "COPPICE_DOMAIN", value_name = "NAME[:PORT]")]
    domain: Option<String>,
    /// Registries on private addresses that requests may name
    #[arg(long, env = "COPPICE_ALLOW_REGISTRY", value_name = "HOST[:PORT]", value_delimiter = ',')]
    allow_registry: Vec<String>,
    /// The only registries, or paths in them, that requests may name [default: any]
    #[arg(long, env = "COPPICE_ONLY_REGISTRY", value_name = "HOST[/PATH]", value_delimiter = ',')]
    only_registry: Vec<String>,
    /// Registries to ask, in this order, in place of another one or of Docker Hub
    #[arg(
        long,
        env = "COPPICE_REGISTRY_MIRROR",
        value_name = "[REGISTRY=]HOST",
        value_delimiter = ','
    )]
    registry_mirror: Vec<Mirror>,
    /// Certificates of private CAs to trust for registries, in PEM
    #[arg(long, env = "COPPICE_REGISTRY_CA", value_name = "FILE", value_delimiter = ',')]
    registry_ca: Vec<PathBuf>,
    /// The repository of layers: a folder, or s3://BUCKET/PREFIX [default: the last one used]
    #[arg(long, env = "COPPICE_STORE", value_name = "DIR|URL", value_hint = AnyPath)]
    store: Option<Location>,
    /// Where the rest of its cluster reaches this node
    #[arg(long, env = "COPPICE_ADVERTISE", value_name = "URL")]
    pub advertise: Option<Advertised>,
    /// This node's name in a cluster [default: the last one used, or else the host's]
    #[arg(long, env = "COPPICE_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
    // These two stay `None` unless they are given, since a node without a cluster refuses them.
    #[arg(long, env = "COPPICE_LEASE_TIME", value_name = "DURATION", value_parser = seconds)]
    #[arg(help = format!(
        "How long this node may be out of touch before others take over its sandboxes [default: {LEASE_SECONDS}s]"
    ))]
    lease_time: Option<u32>,
    #[arg(long, env = "COPPICE_LOST_TIME", value_name = "DURATION", value_parser = seconds)]
    #[arg(help = format!(
        "How much longer until running sandboxes with no checkpoint count as lost [default: {LOST_SECONDS}s]"
    ))]
    lost_time: Option<u32>,
    /// The CPU features that guests see: x86-64-v2, x86-64-v3 or x86-64-v4 [default: the host's]
    #[arg(long, env = "COPPICE_CPU_BASELINE", value_name = "LEVEL")]
    cpu_baseline: Option<Baseline>,
    /// The most disk space for layers that have a copy elsewhere [default: half the disk]
    #[arg(long, env = "COPPICE_CACHE_SIZE", value_name = "SIZE")]
    cache_size: Option<Bytes>,
    /// How long a read waits for a repository or a registry before it fails
    #[arg(long, env = "COPPICE_FETCH_TIME", value_name = "DURATION", default_value = "5m")]
    #[arg(value_parser = seconds)]
    fetch_time: u32,
    /// The metadata key that names an image to start; empty for none
    #[arg(long, env = "COPPICE_IMAGE_KEY", value_name = "KEY", default_value = "image")]
    image_key: String,
    /// Sizes that the metadata key `size` may name, in MiB
    #[arg(
        long,
        env = "COPPICE_SIZE_CLASS",
        value_name = "NAME=CPUS:MEMORY[:DISK]",
        value_delimiter = ','
    )]
    size_class: Vec<SizeClass>,
    /// How many builds of one key run at once [default: one for each core]
    #[arg(long, env = "COPPICE_BUILDS", value_name = "N")]
    builds: Option<std::num::NonZeroU16>,
    /// How long unused build steps, booted images, uploads and cached packages are kept
    #[arg(long, env = "COPPICE_CACHE_TIME", value_name = "DURATION", default_value = "7d")]
    #[arg(value_parser = seconds)]
    cache_time: u32,
    /// How long a sandbox's record is kept after its end
    #[arg(long, env = "COPPICE_RECORD_TIME", value_name = "DURATION", default_value = "3d")]
    #[arg(value_parser = seconds)]
    record_time: u32,
    /// URLs that are told of each step in a sandbox's life. COPPICE_WEBHOOK_SECRET signs the notices
    #[arg(long, env = "COPPICE_WEBHOOK", value_name = "URL", value_delimiter = ',')]
    webhook: Vec<String>,
    /// A server that is asked at URL/sandbox-hook/ before each of a sandbox's VMs starts, and told when it ends
    #[arg(long, env = "COPPICE_HOOKS", value_name = "URL")]
    hooks: Option<String>,
    /// The memory that all VMs may use together [default: what the host has left]
    #[arg(long, env = "COPPICE_MEMORY_LIMIT", value_name = "MIB")]
    memory_limit: Option<u32>,
    /// Whether guests that wait are asked to give memory back
    #[arg(long, env = "COPPICE_RECLAIM", value_name = "on|off", default_value = "on")]
    reclaim: Switch,
    /// When idle sandboxes hibernate
    #[arg(long, env = "COPPICE_HIBERNATE", value_name = "never|pressure|always")]
    #[arg(default_value = "pressure")]
    hibernate: Hibernate,
    /// How long a sandbox must have been idle before it hibernates
    #[arg(long, env = "COPPICE_HIBERNATE_AFTER", value_name = "DURATION", value_parser = seconds)]
    #[arg(default_value = "30s")]
    hibernate_after: u32,
    /// How long a create, fork or resume waits for memory before it is refused
    // The default is below the 60 seconds for which the SDKs wait for an answer.
    #[arg(long, env = "COPPICE_QUEUE_TIME", value_name = "DURATION", default_value = "50s")]
    #[arg(value_parser = seconds)]
    queue_time: u32,
    /// The most VMs that are kept warm for templates in demand; 0 for none [default: 4 for each core]
    #[arg(long, env = "COPPICE_POOL", value_name = "N")]
    pool: Option<u16>,
    /// The most sets of a namespace, a disk and a VMM that are kept ready for restores; 0 for none [default: 8 times --pool]
    #[arg(long, env = "COPPICE_SPARES", value_name = "N")]
    spares: Option<u16>,
    /// The cgroup that the VMs' cgroups go under
    #[arg(long, env = "COPPICE_CGROUP", value_name = "PATH", default_value = Cgroups::NAME)]
    cgroup: CgroupPath,
    /// The MiB a second that each disk of a sandbox may read and write [default: no limit]
    #[arg(long, env = "COPPICE_DISK_RATE", value_name = "MIB")]
    disk_rate: Option<NonZeroU32>,
    /// The requests a second that each disk of a sandbox may make [default: no limit]
    #[arg(long, env = "COPPICE_DISK_IOPS", value_name = "N")]
    disk_iops: Option<NonZeroU32>,
    /// The MiB a second that a sandbox may send to other hosts, and receive [default: no limit]
    #[arg(long, env = "COPPICE_NETWORK_RATE", value_name = "MIB")]
    network_rate: Option<NonZeroU32>,
}

impl Settings {
    /// What sandboxes' host names end in. The SDKs use it only with `https://`, so it gets the port
    /// of `--tls-listen` unless it names a port itself.
    pub fn domain(&self) -> Option<String> {
        let tls_listen = self.front.tls_listen;
        let domain = self.domain.as_deref().or(tls_listen.map(|_| "coppice.localhost"))?;
        let port = tls_listen
            .map(|address| address.port())
            .filter(|&port| port != 443 && !domain.contains(':'));
        Some(port.map_or_else(|| domain.to_owned(), |port| format!("{domain}:{port}")))
    }
}
