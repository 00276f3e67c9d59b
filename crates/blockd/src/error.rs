use std::{fmt::Display, io};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A request failed in the daemon. The text holds the whole chain of causes.
    #[error("{0}")]
    Refused(String),
    #[error("the block daemon did not start: {0}")]
    Start(String),
    #[error(transparent)]
    Layers(#[from] coppice_layers::Error),
    #[error("cannot {action}")]
    Io { action: String, source: io::Error },
}

pub(crate) trait Context<T> {
    /// Names the step that failed, as the words that follow "cannot".
    fn cannot(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|source| Error::Io { action: action.to_string(), source: source.into() })
    }
}
