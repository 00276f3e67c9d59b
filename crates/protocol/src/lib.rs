//! Wire types and IDs, shared by host, guest and client.

pub mod api;
pub mod control;
pub mod envd;
pub mod templates;

use std::error::Error;

/// An error and all its sources on one line, outermost first.
pub fn error_chain(error: &(dyn Error + 'static)) -> String {
    let messages = std::iter::successors(Some(error), |&error| error.source());
    messages.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
