use std::io;
use std::path::{Path, PathBuf};

pub type Result<T> = std::result::Result<T, Error>;
pub type Source = Box<dyn std::error::Error + Send + Sync>;

/// Whose fault an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// There is no such image.
    NotFound,
    /// The reference, the image or the credentials are bad.
    Invalid,
    /// The registry does not answer as it should.
    Unreachable,
    /// This machine failed.
    Internal,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("invalid image reference {reference:?}: {reason}")]
    Reference { reference: String, reason: &'static str },
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{what} is malformed")]
    Json { what: String, source: serde_json::Error },
    #[error("the data is damaged")]
    Damaged(#[source] io::Error),
    #[error("the data is truncated")]
    Truncated,
    #[error("{what} is damaged: its digest is {actual}, not {expected}")]
    Mismatch { what: &'static str, expected: String, actual: String },
    #[error("an overlaybd image can only be pulled from a registry, and with its annotations")]
    Overlaybd,
    #[error("cannot convert layer {number} of {count} ({name})")]
    Layer { number: usize, count: usize, name: String, source: Box<Error> },
    #[error("entry {name:?}")]
    Entry { name: String, source: Box<Error> },
    #[error(transparent)]
    FileSystem(coppice_ext4::Error),
    #[error("cannot read {}", path.display())]
    File { path: PathBuf, source: io::Error },
    #[error("cannot transfer the image")]
    Transfer(#[source] io::Error),
    #[error("cannot reach the registry {registry}")]
    Unreachable { registry: String, source: Source },
    #[error("cannot download from {host}")]
    Download { host: String, source: Source },
    #[error("cannot store the layer")]
    Store(#[source] Source),
    #[error("the conversion stopped unexpectedly")]
    Stopped(#[from] tokio::task::JoinError),
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Layer { source, .. } | Self::Entry { source, .. } => source.kind(),
            Self::NotFound(_) => ErrorKind::NotFound,
            Self::File { source, .. } if source.kind() == io::ErrorKind::NotFound => {
                ErrorKind::NotFound
            }
            Self::Unreachable { .. } => ErrorKind::Unreachable,
            Self::Store(_) | Self::Stopped(_) => ErrorKind::Internal,
            Self::FileSystem(coppice_ext4::Error::Damaged(_)) => ErrorKind::Internal,
            _ => ErrorKind::Invalid,
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Invalid(message.into())
    }

    pub fn store(source: impl Into<Source>) -> Self {
        Self::Store(source.into())
    }

    pub fn file(path: &Path) -> impl Fn(io::Error) -> Self {
        |source| Self::File { path: path.into(), source }
    }

    /// Classifies the failure of a chain of readers. Ours pass an `Error` up through the decoders,
    /// so anything else is a decoder's complaint.
    pub fn reading(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Truncated,
            _ => Self::Damaged(error),
        })
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

impl From<coppice_ext4::Error> for Error {
    fn from(error: coppice_ext4::Error) -> Self {
        match error {
            coppice_ext4::Error::Content(source) => Self::reading(source),
            coppice_ext4::Error::Disk(source) => Self::store(source),
            other => Self::FileSystem(other),
        }
    }
}
