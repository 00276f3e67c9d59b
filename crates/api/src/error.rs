//! Errors as the SDKs expect them.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use coppice_orchestrator::Error;
use coppice_protocol::api::ErrorBody;
use coppice_protocol::error_chain;

#[derive(Debug)]
pub(crate) struct ApiError {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
    /// One of the few that E2B defines.
    code: Option<&'static str>,
    /// The request has used up most of the time that the SDKs give it. They would repeat it in what
    /// is left, and then report a time-out in place of this answer.
    is_late: bool,
}

pub(crate) type Result<T> = std::result::Result<T, ApiError>;

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), code: None, is_late: false }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn into_body(self) -> ErrorBody {
        ErrorBody {
            code: self.status.as_u16(),
            message: self.message,
            error_code: self.code.map(Into::into),
        }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let message = error_chain(&error);
        let status = match error {
            Error::NotFound(_) => StatusCode::NOT_FOUND,
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::Conflict(_) | Error::Unresponsive | Error::Mismatch => StatusCode::CONFLICT,
            Error::Limited(_) | Error::Full => StatusCode::TOO_MANY_REQUESTS,
            Error::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Error::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            // The request chose that server, so its failure is not the node's.
            Error::Upstream(_) => StatusCode::FAILED_DEPENDENCY,
            Error::Internal(_) | Error::Step { .. } => {
                tracing::error!(error = message, "a request failed");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        let code = match error {
            Error::Unresponsive => Some("sandbox_snapshot_guest_agent_unresponsive"),
            Error::Mismatch => Some("idempotency_request_mismatch"),
            _ => None,
        };
        Self { status, message, code, is_late: matches!(error, Error::Full) }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let no_retry = self.is_late.then_some([("should-retry", "false")]);
        (self.status, no_retry, Json(self.into_body())).into_response()
    }
}
