//! Errors as the SDKs expect them.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use coppice_orchestrator::Error;
use coppice_protocol::api::ErrorBody;
use coppice_protocol::error_chain;

#[derive(Debug)]
pub(crate) struct ApiError(pub(crate) StatusCode, pub(crate) String);

pub(crate) type Result<T> = std::result::Result<T, ApiError>;

impl ApiError {
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, message.into())
    }

    pub(crate) fn into_body(self) -> ErrorBody {
        ErrorBody { code: self.0.as_u16(), message: self.1 }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let message = error_chain(&error);
        let status = match error {
            Error::NotFound(_) => StatusCode::NOT_FOUND,
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::Conflict(_) | Error::Unresponsive => StatusCode::CONFLICT,
            Error::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            Error::Upstream(_) => StatusCode::BAD_GATEWAY,
            Error::Internal(_) | Error::Step { .. } => {
                tracing::error!(error = message, "a request failed");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        Self(status, message)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, Json(self.into_body())).into_response()
    }
}
