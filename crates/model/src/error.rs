//! Why an operation failed, sorted by what its caller can do about it.

use std::sync::Arc;

use coppice_image::ErrorKind;
use coppice_protocol::error_chain;
use serde::{Deserialize, Serialize};

use crate::runtime::Runtime;

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Invalid(String),
    /// The request does not fit the state that the sandbox or template is in.
    #[error("{0}")]
    Conflict(String),
    /// The same request may succeed later.
    #[error("{0}")]
    Unavailable(String),
    /// The owner is at a quota.
    #[error("{0}")]
    Limited(String),
    /// The request has waited for memory in vain. Harbor waits for a slot when it sees these words.
    #[error(
        "this node has reached the maximum number of concurrent sandboxes that its memory can hold; try again"
    )]
    Full,
    /// The host's disk has no room for the work, and none of it was done. A cluster tries new
    /// work on another node.
    #[error("{0}")]
    DiskFull(String),
    #[error("{0}")]
    TooLarge(String),
    /// A guest has left files that cannot be read, or that do not fit where they are carried to.
    #[error("{0}")]
    BadFiles(String),
    #[error("this Idempotency-Key was used for a different request")]
    Mismatch,
    #[error(
        "the first request with this Idempotency-Key was interrupted, and may have been carried out; look for what it made, or use another key"
    )]
    OutcomeUnknown,
    /// The guest was restored, and its envd does not answer.
    #[error(
        "the guest does not answer after its restore; its disk can still be booted, with `memory: false` (`--reboot` in the CLI)"
    )]
    Unresponsive,
    #[error(
        "the saved memory cannot be restored here: {reason}. To boot from its disk, with the files that the guest had flushed, ask again with `memory: false` (`--reboot` in the CLI)"
    )]
    Misfit { reason: String, needs: Arc<Runtime> },
    /// Nothing was done, and the cluster should pass the request on.
    #[error("{0}")]
    Elsewhere(Elsewhere),
    /// Another server, such as a registry, failed.
    #[error("{0}")]
    Upstream(String),
    #[error(transparent)]
    Internal(Cause),
    #[error("cannot {step}")]
    Step { step: String, source: Cause },
}

/// Who can answer a request that this node cannot.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "lowercase")]
pub enum Elsewhere {
    #[error("sandbox {0} is between nodes, or its node is cut off from the catalog")]
    Sandbox(String),
    #[error("that is a matter for the node {0}")]
    Node(String),
    /// Any that can run memory which was saved under this.
    #[error("no node takes new work")]
    Any(Option<Arc<Runtime>>),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Whether a sandbox ended, moved or changed its state before a request got its turn.
    pub fn is_overtaken(&self) -> bool {
        matches!(self, Self::Conflict(_) | Self::NotFound(_) | Self::Elsewhere(_))
    }

    /// For work that panicked. The panic has been logged.
    pub fn panicked() -> Self {
        Self::Internal("the node met a bug of its own; see its log".into())
    }

    /// Harbor waits for a slot when it sees these words.
    pub fn at_quota(most: u32) -> Self {
        Self::Limited(format!(
            "this key has reached its maximum number of concurrent sandboxes, {most}"
        ))
    }

    pub fn moved(sandbox: &str) -> Self {
        Self::Elsewhere(Elsewhere::Sandbox(sandbox.to_owned()))
    }

    /// The same failure, for another who waited for the work.
    pub fn duplicate(&self) -> Self {
        let message = error_chain(self);
        match self {
            Self::NotFound(_) => Self::NotFound(message),
            Self::Invalid(_) => Self::Invalid(message),
            Self::Unavailable(_) => Self::Unavailable(message),
            Self::Upstream(_) => Self::Upstream(message),
            Self::Full => Self::Full,
            Self::DiskFull(_) => Self::DiskFull(message),
            _ => Self::Internal(message.into()),
        }
    }
}

impl From<coppice_recipe::Error> for Error {
    fn from(error: coppice_recipe::Error) -> Self {
        Self::Invalid(error.0)
    }
}

pub trait Context<T> {
    /// Names what could not be done.
    fn step(self, step: impl Into<String>) -> Result<T>;
}

impl<T, E: Into<Cause>> Context<T> for std::result::Result<T, E> {
    fn step(self, step: impl Into<String>) -> Result<T> {
        self.map_err(|source| Error::Step { step: step.into(), source: source.into() })
    }
}

/// These errors name their own step.
macro_rules! internal {
    ($($error:ty),*) => {$(
        impl From<$error> for Error {
            fn from(error: $error) -> Self {
                Self::Internal(error.into())
            }
        }
    )*};
}

internal!(
    coppice_assets::Error,
    coppice_blockd::Error,
    coppice_layers::Error,
    coppice_net::Error,
    coppice_vmm::Error,
    tokio::task::JoinError
);

impl From<coppice_catalog::Error> for Error {
    fn from(error: coppice_catalog::Error) -> Self {
        match error {
            coppice_catalog::Error::Away(_) => Self::Unavailable(error.to_string()),
            _ => Self::Internal(error.into()),
        }
    }
}

impl From<coppice_image::Error> for Error {
    fn from(error: coppice_image::Error) -> Self {
        match error.kind() {
            ErrorKind::NotFound => Self::NotFound(error_chain(&error)),
            ErrorKind::Invalid => Self::Invalid(error_chain(&error)),
            ErrorKind::Unreachable => Self::Upstream(error_chain(&error)),
            ErrorKind::Internal => Self::Internal(error.into()),
        }
    }
}
