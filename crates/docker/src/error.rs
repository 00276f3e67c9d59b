//! Errors, as Docker gives them: a status, and a JSON object with a message.

use std::fmt::{self, Display};

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use coppice_protocol::error_chain;
use serde_json::json;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub struct Error {
    pub(crate) status: u16,
    pub(crate) message: String,
}

impl Error {
    pub(crate) fn new(status: u16, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(400, message)
    }

    pub(crate) fn conflict(message: impl Into<String>) -> Self {
        Self::new(409, message)
    }

    /// For what Docker does and Coppice does not.
    pub(crate) fn refused(what: impl Display, why: &str) -> Self {
        let colon = if why.is_empty() { "" } else { ": " };
        Self::invalid(format!("Coppice does not support {what}{colon}{why}"))
    }

    pub(crate) fn is_not_found(&self) -> bool {
        self.status == 404
    }

    /// Whether the node was only out of reach, as it is while it restarts.
    pub(crate) fn is_passing(&self) -> bool {
        matches!(self.status, 502 | 503)
    }

    /// How a stream of progress ends with it.
    pub(crate) fn as_progress(&self) -> serde_json::Value {
        json!({"errorDetail": {"message": self.message}, "error": self.message})
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<coppice_client::Error> for Error {
    fn from(error: coppice_client::Error) -> Self {
        match error {
            coppice_client::Error::Status { status, message } => Self { status, message },
            coppice_client::Error::Rpc(error) => Self::new(error.code.http_status(), error.message),
            other => Self::new(503, error_chain(&other)),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(500, error_chain(&error))
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::new(500, error.to_string())
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        (status, Json(json!({"message": self.message}))).into_response()
    }
}
