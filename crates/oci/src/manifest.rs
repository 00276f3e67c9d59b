//! The JSON documents of an image: index, manifest and configuration, in OCI's and Docker's forms.

use std::collections::BTreeMap;

use coppice_protocol::container::HealthTiming;
use coppice_protocol::images::Details;
use coppice_protocol::templates::architecture;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::Config;
use crate::digest::Digest;
use crate::error::{Error, Result};

/// The most bytes of one document.
pub const MAX_DOCUMENT: u64 = 8 << 20;
/// The most indexes between a name and a manifest.
pub const MAX_NESTING: usize = 4;
/// Docker's own limit. It leaves half of a stack's 255 layers for snapshots.
const MAX_LAYERS: usize = 127;
const OS: &str = "linux";

pub fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|source| Error::Json { what: what.into(), source })
}

pub fn too_large(what: &str) -> Error {
    Error::invalid(format!("{what} is larger than {} MiB", MAX_DOCUMENT >> 20))
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    /// Its name in an OCI layout.
    pub fn tag(&self) -> Option<&str> {
        Some(self.annotations.as_ref()?.get("org.opencontainers.image.ref.name")?)
    }

    fn check_layer(&self) -> Result<()> {
        let kind = &self.media_type;
        let is_known = kind.is_empty() || kind.contains(".tar") || self.is_overlaybd();
        if kind.ends_with("+encrypted") || !is_known {
            return Err(Error::invalid(format!("layers of type {kind:?} are not supported")));
        }
        Ok(())
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    variant: Option<String>,
}

impl Platform {
    fn is_ours(&self) -> bool {
        self.os == OS && self.architecture == architecture()
    }

    fn mismatch<'a>(offered: impl Iterator<Item = &'a Self>) -> Error {
        let offered: Vec<_> = offered.map(|it| format!("{}/{}", it.os, it.architecture)).collect();
        let offered = if offered.is_empty() { "no platform".into() } else { offered.join(", ") };
        let ours = architecture();
        Error::invalid(format!("the image is for {offered:.400}, but this machine is {OS}/{ours}"))
    }
}

/// Picks the entry of an index that suits this machine.
pub fn choose(entries: &[Descriptor]) -> Result<&Descriptor> {
    let suitable = entries.iter().filter(|it| it.platform.as_ref().is_none_or(Platform::is_ours));
    // A named platform beats none, and the lowest variant runs on every CPU.
    let best = suitable
        .min_by_key(|it| (it.platform.is_none(), it.platform.as_ref().map(|it| &it.variant)));
    best.ok_or_else(|| Platform::mismatch(entries.iter().filter_map(|it| it.platform.as_ref())))
}

pub struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

pub fn check_length(layers: usize) -> Result<()> {
    let refusal = || format!("the image has {layers} layers, and must have 1 to {MAX_LAYERS}");
    (1..=MAX_LAYERS).contains(&layers).then_some(()).ok_or_else(|| Error::Invalid(refusal()))
}

/// What a tag or digest can name.
pub enum Document {
    Index(Vec<Descriptor>),
    Manifest(Manifest),
}

impl Document {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            manifests: Option<Vec<Descriptor>>,
            config: Option<Descriptor>,
            layers: Option<Vec<Descriptor>>,
        }
        match parse("the manifest", bytes)? {
            Fields { manifests: Some(entries), config: None, .. } => Ok(Self::Index(entries)),
            Fields { manifests: None, config: Some(config), layers } => {
                let layers = layers.unwrap_or_default();
                layers.iter().try_for_each(Descriptor::check_layer)?;
                Ok(Self::Manifest(Manifest { config, layers }))
            }
            _ => Err(Error::invalid("the manifest is in neither OCI's format nor Docker's second")),
        }
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "PascalCase")]
struct Process {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    #[serde(skip_serializing)]
    labels: Option<BTreeMap<String, String>>,
    #[serde(skip_serializing)]
    exposed_ports: Option<BTreeMap<String, IgnoredAny>>,
    #[serde(skip_serializing)]
    volumes: Option<BTreeMap<String, IgnoredAny>>,
    #[serde(skip_serializing)]
    stop_signal: Option<String>,
    // The rest are Docker's additions to OCI's format.
    #[serde(skip_serializing_if = "Option::is_none")]
    shell: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    on_build: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    healthcheck: Option<Healthcheck>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "PascalCase")]
struct Healthcheck {
    test: Option<Vec<String>>,
    /// Its times. They are read leniently, since only containers need them.
    #[serde(flatten, skip_serializing)]
    timing: serde_json::Map<String, serde_json::Value>,
}

#[derive(Deserialize, Serialize)]
struct RootFs {
    #[serde(default, rename = "type")]
    kind: String,
    diff_ids: Option<Vec<Digest>>,
}

#[derive(Deserialize, Serialize)]
struct ConfigDocument {
    #[serde(flatten)]
    platform: Platform,
    #[serde(skip_serializing)]
    created: Option<String>,
    config: Option<Process>,
    rootfs: RootFs,
}

/// An image's configuration, checked to be one that this machine can convert and run.
pub struct Image {
    pub config: Config,
    /// The digests of the uncompressed layers, bottom first.
    pub diff_ids: Vec<Digest>,
}

impl Image {
    /// `layers` is how many the image comes with.
    pub fn parse(bytes: &[u8], layers: usize) -> Result<Self> {
        let document: ConfigDocument = parse("the image's configuration", bytes)?;
        if !document.platform.is_ours() {
            return Err(Platform::mismatch([&document.platform].into_iter()));
        }
        check_length(layers)?;
        let diff_ids = document.rootfs.diff_ids.unwrap_or_default();
        if diff_ids.len() != layers {
            let listed = diff_ids.len();
            let message = format!("the image has {layers} layers, its configuration {listed}");
            return Err(Error::Invalid(message));
        }
        let process = document.config.unwrap_or_default();
        let variables = process.env.iter().flatten().filter_map(|it| it.split_once('='));
        let Healthcheck { test, timing } = process.healthcheck.unwrap_or_default();
        let details = Details {
            labels: process.labels.unwrap_or_default(),
            ports: process.exposed_ports.unwrap_or_default().into_keys().collect(),
            volumes: process.volumes.unwrap_or_default().into_keys().collect(),
            stop_signal: process.stop_signal.filter(|signal| !signal.is_empty()),
            health: HealthTiming::deserialize(timing).unwrap_or_default(),
        };
        let config = Config {
            env: variables.map(|(name, value)| (name.into(), value.into())).collect(),
            user: process.user.filter(|user| !user.is_empty()),
            workdir: process.working_dir.filter(|workdir| !workdir.is_empty()),
            entrypoint: process.entrypoint.unwrap_or_default(),
            cmd: process.cmd.unwrap_or_default(),
            shell: process.shell.unwrap_or_default(),
            on_build: process.on_build.unwrap_or_default(),
            healthcheck: test.unwrap_or_default(),
            details,
            id: Some(Digest::of(bytes).into()),
            created: document.created,
        };
        Ok(Self { config, diff_ids })
    }

    /// The configuration document of this image, for this machine.
    pub fn encode(self) -> Vec<u8> {
        let Config { env, user, workdir, entrypoint, cmd, shell, on_build, healthcheck, .. } =
            self.config;
        let given = |list: Vec<String>| Some(list).filter(|list| !list.is_empty());
        let document = ConfigDocument {
            platform: Platform {
                os: OS.into(),
                architecture: architecture().into(),
                variant: None,
            },
            created: None,
            config: Some(Process {
                env: Some(env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
                user,
                working_dir: workdir,
                entrypoint: Some(entrypoint),
                cmd: Some(cmd),
                shell: given(shell),
                on_build: given(on_build),
                healthcheck: given(healthcheck)
                    .map(|test| Healthcheck { test: Some(test), ..Healthcheck::default() }),
                ..Process::default()
            }),
            rootfs: RootFs { kind: "layers".into(), diff_ids: Some(self.diff_ids) },
        };
        serde_json::to_vec(&document).expect("strings and lists serialize")
    }
}
