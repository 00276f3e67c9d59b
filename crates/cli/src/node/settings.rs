//! A node's settings. Flags outrank `COPPICE_*` variables, which outrank the file.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coppice_assets::Assets;
use coppice_net::Subnet;
use coppice_orchestrator::{Config, DataDir, Size};
use serde::{Deserialize, Deserializer};

use super::choice::{self, Block, Engine};
use crate::DEFAULT_DATA_DIR;

const DEFAULT_LISTEN: SocketAddr =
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
    #[arg(long, env = "COPPICE_DNS", value_name = "IP[:PORT]", value_delimiter = ',', value_parser = coppice_net::parse_resolver)]
    #[serde(deserialize_with = "resolvers")]
    dns: Vec<SocketAddr>,
    /// A private range that this host does not use, for links to sandboxes [default: 10.213.0.0/16]
    #[arg(long, env = "COPPICE_SUBNET", value_name = "CIDR")]
    #[serde(deserialize_with = "subnet")]
    subnet: Option<Subnet>,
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
            dns: if self.dns.is_empty() { file.dns } else { self.dns },
            subnet: self.subnet.or(file.subnet),
            config: None,
        })
    }

    pub fn data_dir(&self) -> &Path {
        self.data_dir.as_deref().unwrap_or(Path::new(DEFAULT_DATA_DIR))
    }

    pub fn listen(&self) -> SocketAddr {
        self.listen.unwrap_or(DEFAULT_LISTEN)
    }

    /// The size of new templates. What is not set comes from `default`.
    pub fn size(&self, default: Size) -> Size {
        Size {
            cpus: self.cpus.unwrap_or(default.cpus),
            memory_mib: self.memory.unwrap_or(default.memory_mib),
            disk_mib: self.disk.unwrap_or(default.disk_mib),
        }
    }

    pub fn assets(&self) -> Result<Assets> {
        Ok(Assets::open(&DataDir::assets(&DataDir::create(self.data_dir())?))?)
    }

    /// Chooses the engine and the block back end, and logs why.
    pub fn node_config(&self) -> Result<Config> {
        let assets = self.assets()?;
        let mut has_firecracker = assets.current()?.firecracker.is_some();
        if let Some(binary) = coppice_vmm::find_program("firecracker").filter(|_| !has_firecracker)
        {
            has_firecracker = assets.set_firecracker(&binary).is_ok();
        }
        let (engine, why) = choice::engine(self.engine, has_firecracker)?;
        tracing::info!("engine: {engine}, because {why}");
        let (block, why) = choice::block(self.block)?;
        tracing::info!("disks: {block}, because {why}");
        let resolvers =
            if self.dns.is_empty() { coppice_net::host_resolvers() } else { self.dns.clone() };
        let network =
            coppice_net::Config { subnet: self.subnet.unwrap_or(Subnet::DEFAULT), resolvers };
        Ok(Config {
            program: std::env::current_exe().context("cannot find this program's file")?,
            engine,
            block,
            network: Some(network),
            size: self.size(Size::DEFAULT),
            fault_file: None,
        })
    }
}

fn parse(bytes: &[u8]) -> Result<Settings> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.context("it is not UTF-8, as TOML must be: save it as UTF-8")?;
    Ok(toml::from_str(text.trim_start_matches('\u{feff}'))?)
}

fn subnet<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Subnet>, D::Error> {
    String::deserialize(from)?.parse().map(Some).map_err(serde::de::Error::custom)
}

fn resolvers<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<SocketAddr>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "an address, or a list of addresses")]
    enum OneOrMany {
        One(String),
        Many(Vec<String>),
    }
    let list = match OneOrMany::deserialize(from)? {
        OneOrMany::One(list) => list,
        OneOrMany::Many(items) => items.join(","),
    };
    let parsed = list.split_terminator(',').map(|item| coppice_net::parse_resolver(item.trim()));
    parsed.collect::<Result<_, _>>().map_err(serde::de::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_file_as_windows_saves_it() {
        let text = "\u{feff}data-dir = '/srv'\r\ncpus = 4\r\ndns = ['10.0.0.1', '10.0.0.2:54']\r\n";
        let settings = parse(text.as_bytes()).unwrap();
        assert_eq!((settings.data_dir(), settings.cpus), (Path::new("/srv"), Some(4)));
        assert_eq!(settings.dns.iter().map(SocketAddr::port).collect::<Vec<_>>(), [53, 54]);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let error = parse(b"cpus = 1\nsubnet = '10.0.0.1/16'\n").err().unwrap().to_string();
        assert!(error.contains("line 2") && error.contains("private IPv4 network"), "{error}");
    }
}
