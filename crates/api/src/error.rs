//! Errors as the SDKs expect them.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use coppice_model::{Elsewhere, Error};
use coppice_protocol::api::ErrorBody;
use coppice_protocol::error_chain;

const OUTCOME_UNKNOWN: &str = "idempotency_outcome_unknown";

#[derive(Debug)]
pub(crate) struct ApiError {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
    /// One of the few that E2B defines.
    code: Option<&'static str>,
    /// Tells the SDKs not to repeat the request.
    is_final: bool,
    /// Who else in a cluster could answer. It goes with the response, as an extension.
    pub(crate) elsewhere: Option<Elsewhere>,
}

pub(crate) type Result<T> = std::result::Result<T, ApiError>;

/// Refuses a request with a 400, unless something `holds` of it.
pub(crate) fn ensure(holds: bool, message: impl Into<String>) -> Result<()> {
    if holds { Ok(()) } else { Err(ApiError::invalid(message)) }
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), code: None, is_final: false, elsewhere: None }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// For a request that may have been carried out. It is no 503, since older JS SDKs repeat
    /// those whatever `Should-Retry` says.
    pub(crate) fn outcome_unknown(why: &str) -> Self {
        let message = format!("{why}; the request may have been carried out");
        let error = Self::new(StatusCode::INTERNAL_SERVER_ERROR, message);
        Self { code: Some(OUTCOME_UNKNOWN), ..error.without_retry() }
    }

    pub(crate) fn without_retry(self) -> Self {
        Self { is_final: true, ..self }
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
            Error::Conflict(_)
            | Error::Unresponsive
            | Error::Mismatch
            | Error::OutcomeUnknown
            | Error::Misfit { .. } => StatusCode::CONFLICT,
            Error::Limited(_) | Error::Full => StatusCode::TOO_MANY_REQUESTS,
            Error::DiskFull(_) => StatusCode::INSUFFICIENT_STORAGE,
            Error::BadFiles(_) => StatusCode::UNPROCESSABLE_ENTITY,
            Error::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Error::Unavailable(_) | Error::Elsewhere(_) => StatusCode::SERVICE_UNAVAILABLE,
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
            Error::OutcomeUnknown => Some(OUTCOME_UNKNOWN),
            _ => None,
        };
        // The request has used up most of the time that the SDKs give it. They would repeat it in
        // what is left, and then report a time-out in place of this answer.
        let is_final = matches!(error, Error::Full);
        let elsewhere = match error {
            Error::Elsewhere(elsewhere) => Some(elsewhere),
            Error::DiskFull(_) => Some(Elsewhere::Any(None)),
            Error::Misfit { needs, .. } => Some(Elsewhere::Any(Some(needs))),
            _ => None,
        };
        Self { status, message, code, is_final, elsewhere }
    }
}

impl From<coppice_cluster::RoutingError> for ApiError {
    fn from(error: coppice_cluster::RoutingError) -> Self {
        let is_missing = matches!(error, coppice_cluster::RoutingError::NoSuchNode(_));
        let status =
            if is_missing { StatusCode::NOT_FOUND } else { StatusCode::SERVICE_UNAVAILABLE };
        Self::new(status, error_chain(&error))
    }
}

impl IntoResponse for ApiError {
    fn into_response(mut self) -> Response {
        let no_retry = self.is_final.then_some([("should-retry", "false")]);
        (self.status, no_retry, self.elsewhere.take().map(Extension), Json(self.into_body()))
            .into_response()
    }
}
