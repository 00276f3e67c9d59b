//! From settings to what a node is opened with.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coppice_assets::Assets;
use coppice_cluster::Joining;
use coppice_model::{Size, Wanted};
use coppice_net::Range;
use coppice_orchestrator::{Config, Hooks, Rules, Webhooks};
use coppice_store::{DataDir, Location, Storage};
use coppice_vmm::EngineKind;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::values::{CatalogPlace, SizeClass};
use super::{LEASE_SECONDS, LOST_SECONDS, Settings};
use crate::node::choice;

/// Below this the governor's marks would leave no room for a VM.
const LEAST_MEMORY_LIMIT: u32 = 384;

/// All those in these PEM files, of which each must have one.
fn certificates(files: &[PathBuf]) -> Result<Vec<CertificateDer<'static>>> {
    let read = |file: &PathBuf| {
        let text = std::fs::read(file)?;
        let found = CertificateDer::pem_slice_iter(
            text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text),
        );
        let found = found.collect::<Result<Vec<_>, _>>()?;
        ensure!(!found.is_empty(), "it has none");
        Ok(found)
    };
    let named = |file| {
        read(file)
            .with_context(|| format!("cannot read certificates in PEM from {}", file.display()))
    };
    Ok(files.iter().map(named).collect::<Result<Vec<_>>>()?.concat())
}

impl Settings {
    pub fn api_options(&self) -> coppice_api::Options {
        let sizes = self.size_class.iter().map(|SizeClass(name, size)| (name.clone(), *size));
        coppice_api::Options {
            domain: self.domain(),
            image_key: Some(self.image_key.clone()).filter(|key| !key.is_empty()),
            sizes: sizes.collect(),
        }
    }

    /// The size of new templates. What is not set comes from `default`.
    pub fn size(&self, default: Size) -> Size {
        Wanted { cpus: self.cpus, memory_mib: self.memory, disk_mib: self.disk }.or(default)
    }

    pub fn assets(&self) -> Result<Assets> {
        Ok(Assets::open(&DataDir::assets(&DataDir::create(&self.data_dir)?))?)
    }

    /// For a node that takes no requests, if the catalog is a cluster's.
    pub fn joining(&self) -> Result<Option<Joining>> {
        let Some(CatalogPlace::Postgres(catalog)) = self.front.catalog.clone() else {
            let times = self.lease_time.or(self.lost_time);
            ensure!(
                self.advertise.is_none() && self.node_name.is_none() && times.is_none(),
                "--advertise, --node-name, --lease-time and --lost-time need --catalog postgres://..."
            );
            return Ok(None);
        };
        let lease_seconds = self.lease_time.unwrap_or(LEASE_SECONDS);
        ensure!((2..=600).contains(&lease_seconds), "the lease time must be from 2s to 10m");
        Ok(Some(Joining {
            catalog,
            name: self.node_name.clone(),
            url: None,
            certificate: None,
            lease_seconds,
            lost_seconds: self.lost_time.unwrap_or(LOST_SECONDS),
        }))
    }

    pub fn storage(&self) -> Result<Storage> {
        ensure!(self.fetch_time > 0, "the fetch time must be at least 1s");
        Ok(Storage {
            repository: match self.store.clone() {
                Some(Location::Folder(dir)) => Some(Location::Folder(resolve(&dir)?)),
                other => other,
            },
            catalog: match &self.front.catalog {
                Some(CatalogPlace::File(path)) => Some(path.clone()),
                _ => None,
            },
            cache_bytes: self.cache_size.map(|size| size.0),
            fetch_seconds: self.fetch_time,
        })
    }

    /// The engine, and why. A data folder that has no Firecracker gets the one on `PATH`.
    pub fn choose_engine(&self) -> Result<(EngineKind, String)> {
        let assets = self.assets()?;
        let stored = assets.current()?.firecracker.map(|digest| assets.path(&digest));
        let on_path = coppice_vmm::find_program("firecracker").filter(|_| stored.is_none());
        let firecracker = match on_path.map(|binary| assets.set_firecracker(&binary)) {
            Some(Err(error)) => Err(coppice_protocol::error_chain(&error)),
            _ => choice::firecracker_version(assets.firecracker()).map(drop),
        };
        choice::engine(self.engine, firecracker)
    }

    /// What `--close` names and, in a pod, the Services of its cluster.
    fn closed_ranges(&self) -> Vec<Range> {
        let api = std::env::var("KUBERNETES_SERVICE_HOST").ok().and_then(|api| api.parse().ok());
        let services = api.and_then(|api| coppice_net::kubernetes_services(api, &self.close));
        if let Some(range) = services {
            tracing::info!("closing {range} to guests, since this cluster's Services start there");
        }
        self.close.iter().copied().chain(services).collect()
    }

    /// Chooses the engine and the block back end, and logs why.
    pub fn node_config(&self) -> Result<Config> {
        ensure!(
            self.memory_limit.is_none_or(|mib| mib >= LEAST_MEMORY_LIMIT),
            "the memory limit is in MiB, and must be at least {LEAST_MEMORY_LIMIT}"
        );
        let bytes = |mib: Option<NonZeroU32>| NonZeroU64::new(u64::from(mib?.get()) << 20);
        let (engine, why) = self.choose_engine()?;
        tracing::info!("engine: {engine}, because {why}");
        let (block, why) = choice::block(self.block, &self.data_dir, true)?;
        tracing::info!("disks: {block}, because {why}");
        let resolvers =
            if self.dns.is_empty() { coppice_net::host_resolvers() } else { self.dns.clone() };
        let network = coppice_net::Config {
            subnet: self.subnet,
            resolvers,
            open: self.open.clone(),
            always_open: self.always_open.clone(),
            close: self.closed_ranges(),
            connections: self.connection_limit,
            rate: bytes(self.network_rate).map(u64::from),
        };
        let authorities = certificates(&self.registry_ca)?;
        let authorities = authorities.iter().map(|it| reqwest::Certificate::from_der(it));
        Ok(Config {
            program: std::env::current_exe().context("cannot find this program's file")?,
            engine,
            block,
            baseline: self.cpu_baseline,
            network: Some(network),
            library: coppice_library::Config {
                size: self.size(Size::DEFAULT),
                builds: self.builds,
                cache_seconds: self.cache_time,
            },
            egress: coppice_egress::Config {
                authorities: certificates(&self.egress_ca)?,
                apt_snapshots: self.apt_snapshot.clone(),
                network: None,
            },
            registries: coppice_image::Access {
                allowed: self.allow_registry.clone(),
                mirrors: self.registry_mirror.clone(),
                only: self.only_registry.clone(),
                authorities: authorities.collect::<Result<_, _>>()?,
                ..Default::default()
            },
            storage: self.storage()?,
            record_seconds: self.record_time,
            webhooks: Webhooks {
                urls: self.webhook.clone(),
                secret: std::env::var("COPPICE_WEBHOOK_SECRET").ok(),
            },
            hooks: self.hooks.as_deref().map(Hooks::new).transpose()?,
            rules: Rules {
                reclaim: self.reclaim.0,
                hibernate: self.hibernate,
                hibernate_after_seconds: self.hibernate_after,
            },
            memory_limit_mib: self.memory_limit,
            pool: self.pool,
            spares: self.spares,
            queue_seconds: self.queue_time,
            cgroup: self.cgroup.0.clone(),
            disk_rate: coppice_blockd::Rate {
                bytes: bytes(self.disk_rate),
                requests: self.disk_iops.map(Into::into),
            },
            fault_file: None,
        })
    }
}

/// An absolute path with no `..` or link in the part of it that exists.
fn resolve(path: &Path) -> std::io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    match (path.canonicalize(), path.parent().zip(path.file_name())) {
        (Err(_), Some((parent, name))) => Ok(resolve(parent)?.join(name)),
        (resolved, _) => resolved,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_new_folder_may_be_named_through_a_parent() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path().canonicalize().unwrap();
        std::fs::create_dir(root.join("here")).unwrap();
        assert_eq!(super::resolve(&root.join("here/../a/b")).unwrap(), root.join("a/b"));
    }

    #[test]
    fn a_file_of_certificates_is_read_however_it_was_saved() {
        let read = |parts: &[&[u8]]| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, parts.concat()).unwrap();
            super::certificates(&[file.path().into()])
        };
        let pem = b"-----BEGIN CERTIFICATE-----\r\nAQID\r\n-----END CERTIFICATE-----\r\n";
        for before in [&b""[..], b"\xef\xbb\xbf", b"# Soci\xe9t\xe9, in Latin-1\n"] {
            assert_eq!(read(&[before, pem]).unwrap(), [vec![1, 2, 3].into()]);
        }
        assert_eq!(read(&[b"AQID"]).unwrap_err().root_cause().to_string(), "it has none");
    }
}
