//! A node's settings. Flags outrank `COPPICE_*` variables, which outrank the file.

mod config;
mod values;

pub use values::CatalogPlace;

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coppice_image::Mirror;
use coppice_net::{Opening, Range, Subnet};
use coppice_protocol::memory::Hibernate;
use coppice_store::Location;
use coppice_vmm::Baseline;
use serde::Deserialize;

use self::values::{
    Advertised, Bytes, CgroupPath, Resolver, Seconds, SizeClass, Switch, list, one,
};
use super::choice::{Block, Engine};
use crate::DEFAULT_DATA_DIR;

pub const DEFAULT_LISTEN: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 8000);

#[derive(clap::Args, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// A TOML file of these settings, named like the flags: data_dir = "/srv/coppice"
    #[arg(long, env = "COPPICE_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
    /// Where the node keeps everything [default: /var/lib/coppice]
    #[arg(long, env = "COPPICE_DATA_DIR", value_name = "DIR")]
    #[serde(alias = "data-dir")]
    data_dir: Option<PathBuf>,
    /// The address of the API and the proxy [default: 127.0.0.1:8000]
    #[arg(long, env = "COPPICE_LISTEN", value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// What runs the VMs [default: auto]
    #[arg(long, env = "COPPICE_ENGINE", ignore_case = true)]
    pub engine: Option<Engine>,
    /// How disks reach the VMs [default: auto]
    #[arg(long, env = "COPPICE_BLOCK", ignore_case = true)]
    pub block: Option<Block>,
    /// The vCPUs of new templates [default: 2]
    #[arg(long, env = "COPPICE_CPUS", value_name = "N")]
    cpus: Option<u32>,
    /// The memory of new templates [default: 1024]
    #[arg(long, env = "COPPICE_MEMORY", value_name = "MIB")]
    memory: Option<u32>,
    /// The free disk space of new templates [default: 20480]
    #[arg(long, env = "COPPICE_DISK", value_name = "MIB")]
    disk: Option<u64>,
    /// Name servers for guests' queries [default: those of /etc/resolv.conf]
    #[arg(long, env = "COPPICE_DNS", value_name = "IP[:PORT]", value_delimiter = ',')]
    #[serde(deserialize_with = "list")]
    dns: Vec<Resolver>,
    /// A private range that this host does not use, for links to sandboxes [default: 10.213.0.0/16]
    #[arg(long, env = "COPPICE_SUBNET", value_name = "CIDR")]
    #[serde(deserialize_with = "one")]
    subnet: Option<Subnet>,
    /// Private ranges or HOST:PORTs that sandboxes may reach if their own policy allows it
    #[arg(long, env = "COPPICE_OPEN", value_name = "TARGET", value_delimiter = ',')]
    #[serde(deserialize_with = "list")]
    open: Vec<Opening>,
    /// Those that they may reach under any policy, "no internet" too
    #[arg(long, env = "COPPICE_ALWAYS_OPEN", value_name = "TARGET", value_delimiter = ',')]
    #[serde(alias = "always-open", deserialize_with = "list")]
    always_open: Vec<Opening>,
    /// More ranges that sandboxes may not reach, such as a cluster's pods and Services
    #[arg(long, env = "COPPICE_CLOSE", value_name = "CIDR", value_delimiter = ',')]
    #[serde(deserialize_with = "list")]
    close: Vec<Range>,
    /// How many connections to other hosts a sandbox may have open [default: 4096]
    #[arg(long, env = "COPPICE_CONNECTION_LIMIT", value_name = "N")]
    #[serde(alias = "connection-limit")]
    connection_limit: Option<std::num::NonZeroU16>,
    /// What sandboxes' host names end in [default with TLS: coppice.localhost]
    #[arg(long, env = "COPPICE_DOMAIN", value_name = "NAME[:PORT]")]
    domain: Option<String>,
    /// An address that serves the same with TLS and HTTP/2
    #[arg(long, env = "COPPICE_TLS_LISTEN", value_name = "IP:PORT")]
    #[serde(alias = "tls-listen")]
    pub tls_listen: Option<SocketAddr>,
    /// Its certificate chain, in PEM [default: from a CA that the node makes]
    #[arg(long, env = "COPPICE_TLS_CERT", value_name = "FILE")]
    #[serde(alias = "tls-cert")]
    pub tls_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, env = "COPPICE_TLS_KEY", value_name = "FILE")]
    #[serde(alias = "tls-key")]
    pub tls_key: Option<PathBuf>,
    /// Registries on private addresses that requests may name
    #[arg(long, env = "COPPICE_ALLOW_REGISTRY", value_name = "HOST[:PORT]", value_delimiter = ',')]
    #[serde(alias = "allow-registry", deserialize_with = "list")]
    allow_registry: Vec<String>,
    /// The only registries, or paths in them, that requests may name [default: any]
    #[arg(long, env = "COPPICE_ONLY_REGISTRY", value_name = "HOST[/PATH]", value_delimiter = ',')]
    #[serde(alias = "only-registry", deserialize_with = "list")]
    only_registry: Vec<String>,
    /// Registries to ask, in this order, in place of another one or of Docker Hub
    #[arg(
        long,
        env = "COPPICE_REGISTRY_MIRROR",
        value_name = "[REGISTRY=]HOST",
        value_delimiter = ','
    )]
    #[serde(alias = "registry-mirror", deserialize_with = "list")]
    registry_mirror: Vec<Mirror>,
    /// Certificates of private CAs to trust for registries, in PEM
    #[arg(long, env = "COPPICE_REGISTRY_CA", value_name = "FILE", value_delimiter = ',')]
    #[serde(alias = "registry-ca", deserialize_with = "list")]
    registry_ca: Vec<PathBuf>,
    /// The repository of layers: a folder, or s3://BUCKET/PREFIX [default: the last one used]
    #[arg(long, env = "COPPICE_STORE", value_name = "DIR|URL")]
    #[serde(deserialize_with = "one")]
    store: Option<Location>,
    /// A cluster's postgres:// URL, or a file to take over from another node [default: the last file used]
    #[arg(long, env = "COPPICE_CATALOG", value_name = "URL|FILE", hide_env_values = true)]
    #[serde(deserialize_with = "one")]
    catalog: Option<CatalogPlace>,
    /// Where the rest of its cluster reaches this node
    #[arg(long, env = "COPPICE_ADVERTISE", value_name = "URL")]
    #[serde(deserialize_with = "one")]
    pub advertise: Option<Advertised>,
    /// Its name in a cluster [default: the last one used, or else the host's]
    #[arg(long, env = "COPPICE_NODE_NAME", value_name = "NAME")]
    #[serde(alias = "node-name")]
    node_name: Option<String>,
    /// How long it may be out of touch before others take over its sandboxes [default: 20s]
    #[arg(long, env = "COPPICE_LEASE_TIME", value_name = "DURATION")]
    #[serde(alias = "lease-time", deserialize_with = "one")]
    lease_time: Option<Seconds>,
    /// How much longer until running sandboxes with no checkpoint count as lost [default: 2m]
    #[arg(long, env = "COPPICE_LOST_TIME", value_name = "DURATION")]
    #[serde(alias = "lost-time", deserialize_with = "one")]
    lost_time: Option<Seconds>,
    /// The CPU features that guests see: x86-64-v2, x86-64-v3 or x86-64-v4 [default: the host's]
    #[arg(long, env = "COPPICE_CPU_BASELINE", value_name = "LEVEL")]
    #[serde(alias = "cpu-baseline", deserialize_with = "one")]
    cpu_baseline: Option<Baseline>,
    /// The most disk space for layers that have a copy elsewhere [default: half the disk]
    #[arg(long, env = "COPPICE_CACHE_SIZE", value_name = "SIZE")]
    #[serde(alias = "cache-size", deserialize_with = "one")]
    cache_size: Option<Bytes>,
    /// How long a read waits for a repository or a registry before it fails [default: 5m]
    #[arg(long, env = "COPPICE_FETCH_TIME", value_name = "DURATION")]
    #[serde(alias = "fetch-time", deserialize_with = "one")]
    fetch_time: Option<Seconds>,
    /// The metadata key that names an image to start; empty for none [default: image]
    #[arg(long, env = "COPPICE_IMAGE_KEY", value_name = "KEY")]
    #[serde(alias = "image-key")]
    image_key: Option<String>,
    /// Sizes that the metadata key `size` may name, in MiB
    #[arg(
        long,
        env = "COPPICE_SIZE_CLASS",
        value_name = "NAME=CPUS:MEMORY[:DISK]",
        value_delimiter = ','
    )]
    #[serde(alias = "size-class", deserialize_with = "list")]
    size_class: Vec<SizeClass>,
    /// How many builds of one key run at once [default: one for each core]
    #[arg(long, env = "COPPICE_BUILDS", value_name = "N")]
    builds: Option<std::num::NonZeroU16>,
    /// How long unused build steps, booted images and uploads are kept [default: 7d]
    #[arg(long, env = "COPPICE_CACHE_TIME", value_name = "DURATION")]
    #[serde(alias = "cache-time", deserialize_with = "one")]
    cache_time: Option<Seconds>,
    /// How long a sandbox's record is kept after its end [default: 3d]
    #[arg(long, env = "COPPICE_RECORD_TIME", value_name = "DURATION")]
    #[serde(alias = "record-time", deserialize_with = "one")]
    record_time: Option<Seconds>,
    /// URLs that are told of each step in a sandbox's life. COPPICE_WEBHOOK_SECRET signs the notices
    #[arg(long, env = "COPPICE_WEBHOOK", value_name = "URL", value_delimiter = ',')]
    #[serde(deserialize_with = "list")]
    webhook: Vec<String>,
    /// The memory that all VMs may use together [default: what the host has left]
    #[arg(long, env = "COPPICE_MEMORY_LIMIT", value_name = "MIB")]
    #[serde(alias = "memory-limit")]
    memory_limit: Option<u32>,
    /// Whether guests that wait are asked to give memory back [default: on]
    #[arg(long, env = "COPPICE_RECLAIM", value_name = "on|off")]
    #[serde(deserialize_with = "one")]
    reclaim: Option<Switch>,
    /// When idle sandboxes hibernate [default: pressure]
    #[arg(long, env = "COPPICE_HIBERNATE", value_name = "never|pressure|always")]
    #[serde(deserialize_with = "one")]
    hibernate: Option<Hibernate>,
    /// How long a sandbox must have been idle for that [default: 30s]
    #[arg(long, env = "COPPICE_HIBERNATE_AFTER", value_name = "DURATION")]
    #[serde(alias = "hibernate-after", deserialize_with = "one")]
    hibernate_after: Option<Seconds>,
    /// How long a create, fork or resume waits for memory before it is refused [default: 50s]
    #[arg(long, env = "COPPICE_QUEUE_TIME", value_name = "DURATION")]
    #[serde(alias = "queue-time", deserialize_with = "one")]
    queue_time: Option<Seconds>,
    /// The most VMs that are kept warm for templates in demand; 0 for none [default: 4 for each core]
    #[arg(long, env = "COPPICE_POOL", value_name = "N")]
    pool: Option<u16>,
    /// The most sets of a namespace, a disk and a VMM that are kept ready for restores; 0 for none [default: 8 times --pool]
    #[arg(long, env = "COPPICE_SPARES", value_name = "N")]
    spares: Option<u16>,
    /// The cgroup that the VMs' cgroups go under [default: coppice]
    #[arg(long, env = "COPPICE_CGROUP", value_name = "PATH")]
    #[serde(deserialize_with = "one")]
    cgroup: Option<CgroupPath>,
    /// The MiB a second that each disk of a sandbox may read and write [default: no limit]
    #[arg(long, env = "COPPICE_DISK_RATE", value_name = "MIB")]
    #[serde(alias = "disk-rate")]
    disk_rate: Option<NonZeroU32>,
    /// The requests a second that it may make [default: no limit]
    #[arg(long, env = "COPPICE_DISK_IOPS", value_name = "N")]
    #[serde(alias = "disk-iops")]
    disk_iops: Option<NonZeroU32>,
    /// The MiB a second that a sandbox may send to other hosts, and receive [default: no limit]
    #[arg(long, env = "COPPICE_NETWORK_RATE", value_name = "MIB")]
    #[serde(alias = "network-rate")]
    network_rate: Option<NonZeroU32>,
}

impl Settings {
    /// Fills what is not set from the file, if one is named.
    pub fn with_file(self) -> Result<Self> {
        let Some(path) = &self.config else { return Ok(self) };
        let read = || parse(&std::fs::read(path)?);
        let file = read().with_context(|| format!("cannot read {}", path.display()))?;
        let beside_file = |dir| path.parent().unwrap_or(Path::new("")).join::<PathBuf>(dir);
        Ok(Self {
            data_dir: self.data_dir.or(file.data_dir.map(beside_file)),
            listen: self.listen.or(file.listen),
            engine: self.engine.or(file.engine),
            block: self.block.or(file.block),
            cpus: self.cpus.or(file.cpus),
            memory: self.memory.or(file.memory),
            disk: self.disk.or(file.disk),
            dns: either(self.dns, file.dns),
            subnet: self.subnet.or(file.subnet),
            open: either(self.open, file.open),
            always_open: either(self.always_open, file.always_open),
            close: either(self.close, file.close),
            connection_limit: self.connection_limit.or(file.connection_limit),
            allow_registry: either(self.allow_registry, file.allow_registry),
            size_class: either(self.size_class, file.size_class),
            webhook: either(self.webhook, file.webhook),
            domain: self.domain.or(file.domain),
            tls_listen: self.tls_listen.or(file.tls_listen),
            only_registry: either(self.only_registry, file.only_registry),
            registry_mirror: either(self.registry_mirror, file.registry_mirror),
            registry_ca: either(
                self.registry_ca,
                file.registry_ca.into_iter().map(beside_file).collect(),
            ),
            store: self.store.or(file.store.map(|store| match store {
                Location::Folder(dir) => Location::Folder(beside_file(dir)),
                remote => remote,
            })),
            catalog: self.catalog.or(file.catalog.map(|catalog| match catalog {
                CatalogPlace::File(path) => CatalogPlace::File(beside_file(path)),
                shared => shared,
            })),
            advertise: self.advertise.or(file.advertise),
            node_name: self.node_name.or(file.node_name),
            lease_time: self.lease_time.or(file.lease_time),
            lost_time: self.lost_time.or(file.lost_time),
            cpu_baseline: self.cpu_baseline.or(file.cpu_baseline),
            cache_size: self.cache_size.or(file.cache_size),
            fetch_time: self.fetch_time.or(file.fetch_time),
            image_key: self.image_key.or(file.image_key),
            cache_time: self.cache_time.or(file.cache_time),
            record_time: self.record_time.or(file.record_time),
            tls_cert: self.tls_cert.or(file.tls_cert.map(beside_file)),
            tls_key: self.tls_key.or(file.tls_key.map(beside_file)),
            builds: self.builds.or(file.builds),
            memory_limit: self.memory_limit.or(file.memory_limit),
            reclaim: self.reclaim.or(file.reclaim),
            hibernate: self.hibernate.or(file.hibernate),
            hibernate_after: self.hibernate_after.or(file.hibernate_after),
            queue_time: self.queue_time.or(file.queue_time),
            pool: self.pool.or(file.pool),
            spares: self.spares.or(file.spares),
            cgroup: self.cgroup.or(file.cgroup),
            disk_rate: self.disk_rate.or(file.disk_rate),
            disk_iops: self.disk_iops.or(file.disk_iops),
            network_rate: self.network_rate.or(file.network_rate),
            config: None,
        })
    }

    pub fn data_dir(&self) -> &Path {
        self.data_dir.as_deref().unwrap_or(Path::new(DEFAULT_DATA_DIR))
    }

    pub fn listen(&self) -> SocketAddr {
        self.listen.unwrap_or(DEFAULT_LISTEN)
    }

    /// The SDKs use it only with `https://`, so it has the TLS port unless it names another.
    pub fn domain(&self) -> Option<String> {
        let domain = self.domain.as_deref().or(self.tls_listen.map(|_| "coppice.localhost"))?;
        let port = self
            .tls_listen
            .map(|address| address.port())
            .filter(|&port| port != 443 && !domain.contains(':'));
        Some(port.map_or_else(|| domain.to_owned(), |port| format!("{domain}:{port}")))
    }
}

fn parse(bytes: &[u8]) -> Result<Settings> {
    Ok(toml::from_str(&coppice_recipe::decode(bytes)?)?)
}

fn either<T>(first: Vec<T>, second: Vec<T>) -> Vec<T> {
    if first.is_empty() { second } else { first }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_file_as_windows_saves_it() {
        let text = "\u{feff}data-dir = '/srv'\r\ncpus = 4\r\ndns = ['10.0.0.1', '10.0.0.2:54']\r\n";
        let settings = parse(text.as_bytes()).unwrap();
        assert_eq!((settings.data_dir(), settings.cpus), (Path::new("/srv"), Some(4)));
        assert_eq!(settings.dns.iter().map(|it| it.0.port()).collect::<Vec<_>>(), [53, 54]);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let error = parse(b"cpus = 1\nsubnet = '10.0.0.1/16'\n").err().unwrap().to_string();
        assert!(error.contains("line 2") && error.contains("private IPv4 network"), "{error}");
    }
}
