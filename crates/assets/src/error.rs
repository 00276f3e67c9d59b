use std::io;
use std::path::{Path, PathBuf};

use crate::Digest;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error("no guest kernel is installed in {}: run `coppice setup`", .0.display())]
    NotInstalled(PathBuf),
    #[error("{} is damaged: delete it and run `coppice setup`", path.display())]
    DamagedRecord { path: PathBuf, source: serde_json::Error },
    #[error("{} has format version {version}, which this coppice cannot read", path.display())]
    RecordVersion { path: PathBuf, version: u32 },
    #[error("{0:?} is not a SHA-256 digest")]
    NotADigest(String),
    #[error("building the base image needs root")]
    NeedsRoot,
    #[error("{what} is missing: install the package {package}")]
    MissingPackage { what: &'static str, package: &'static str },
    #[error("the Debian mirror {0:?} is not an http:// or https:// URL")]
    BadMirror(String),
    #[error("{program} failed:\n{output}")]
    Failed { program: &'static str, output: String },
    #[error("cannot use {} as the guest kernel", path.display())]
    Kernel { path: PathBuf, source: io::Error },
    #[error("--kernel-modules needs --kernel")]
    ModulesWithoutKernel,
    #[error("{} holds no kernel modules", .0.display())]
    NoModules(PathBuf),
    #[error("the kernel module {name} is needed, and is not in {}", dir.display())]
    MissingModule { name: String, dir: PathBuf },
    #[error("{} is not Firecracker: `--version` printed {output:?}", path.display())]
    NotFirecracker { path: PathBuf, output: String },
    #[error("cannot download {url}")]
    Download { url: String, source: reqwest::Error },
    #[error("{0} is larger than any Firecracker release")]
    TooLarge(String),
    #[error("{url} has SHA-256 {found}, and should have {expected}")]
    WrongDigest { url: String, found: Digest, expected: String },
    #[error("setup was interrupted")]
    Interrupted(#[from] tokio::task::JoinError),
}

/// Names the operation and the file in an I/O error.
pub(crate) trait Context<T> {
    fn cannot(self, action: &'static str, path: impl AsRef<Path>) -> Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn cannot(self, action: &'static str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|source| Error::Io { action, path: path.as_ref().into(), source })
    }
}
