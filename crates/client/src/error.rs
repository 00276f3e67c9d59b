use coppice_protocol::envd::connect::{self, Code};

pub type Result<T, E = Error> = std::result::Result<T, E>;

type Source = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not an http:// or https:// URL")]
    BadUrl(String),
    #[error("the {0} has characters that HTTP does not allow")]
    BadHeader(&'static str),
    #[error("cannot reach the node at {url}")]
    Unreachable { url: String, source: Source },
    #[error("the connection to {url} broke")]
    Broken { url: String, source: Source },
    #[error("unexpected answer from {url}")]
    Malformed { url: String, source: Source },
    /// The node, or one of envd's plain routes, refused.
    #[error("{message} (HTTP {status})")]
    Status { status: u16, message: String },
    /// One of envd's calls failed.
    #[error(transparent)]
    Rpc(#[from] connect::Error),
}

impl Error {
    /// The HTTP status of a refusal.
    pub fn status(&self) -> Option<u16> {
        match self {
            Self::Status { status, .. } => Some(*status),
            Self::Rpc(error) => Some(error.code.http_status()),
            _ => None,
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.status() == Some(404)
    }

    /// Whether a command was killed at its time limit.
    pub fn is_deadline(&self) -> bool {
        matches!(self, Self::Rpc(error) if error.code == Code::DeadlineExceeded)
    }
}
