use std::{fmt::Display, io};

use crate::Wanted;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("layer {layer} is missing")]
    Missing { layer: String },
    #[error("layer {layer} is damaged: {reason}")]
    Damaged { layer: String, reason: String },
    /// The caller asked for something impossible.
    #[error("{0}")]
    Invalid(String),
    #[error("cannot {action}")]
    Io { action: String, source: io::Error },
}

impl Error {
    /// What a [`Fetch`](crate::Fetch) was asked for, if it gave that back as its error.
    pub fn wanted(&self) -> Option<&Wanted> {
        let Self::Io { source, .. } = self else { return None };
        source.get_ref()?.downcast_ref()
    }

    /// Whether the same work could succeed once the file system has room.
    pub fn is_out_of_space(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io { source, .. } if matches!(source.kind(), StorageFull | QuotaExceeded))
    }

    /// Sorts a failure to read `layer` into damage and trouble with the medium.
    pub(crate) fn reading(layer: impl Display, source: io::Error) -> Self {
        let layer = layer.to_string();
        match source.kind() {
            io::ErrorKind::NotFound => Self::Missing { layer },
            io::ErrorKind::InvalidData => Self::Damaged { layer, reason: source.to_string() },
            io::ErrorKind::UnexpectedEof => {
                Self::Damaged { layer, reason: "it is cut short".into() }
            }
            _ => Self::io("read", layer, source),
        }
    }

    pub(crate) fn io(verb: &str, layer: impl Display, source: io::Error) -> Self {
        Self::Io { action: format!("{verb} layer {layer}"), source }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Missing { .. } => io::ErrorKind::NotFound,
            Error::Damaged { .. } => io::ErrorKind::InvalidData,
            Error::Invalid(_) => io::ErrorKind::InvalidInput,
            Error::Io { source, .. } => source.kind(),
        };
        Self::new(kind, error)
    }
}

/// Stored bytes that make no sense. [`Error::reading`] adds the layer's name.
pub(crate) fn damage(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.into())
}

pub fn is_damage(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::InvalidData
}

pub(crate) fn ensure(holds: bool, otherwise: &str) -> io::Result<()> {
    if holds { Ok(()) } else { Err(damage(otherwise)) }
}
