use std::io;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Why an edit failed. The editor is of no use afterwards.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read or write the disk")]
    Disk(#[source] io::Error),
    #[error("cannot read the file's content")]
    Content(#[source] io::Error),
    #[error("the disk does not hold a converted image, or has been mounted since")]
    Foreign,
    #[error("the file system has a damaged {0}")]
    Damaged(&'static str),
    #[error("the path escapes the root")]
    Escape,
    /// Something that Linux or ext4 cannot represent.
    #[error("{0}")]
    Invalid(&'static str),
    #[error("the file system would exceed its limit of {0}")]
    Limit(&'static str),
}
