//! When to try a request again.

use std::time::{Duration, SystemTime};

use reqwest::Response;
use reqwest::header::RETRY_AFTER;

use crate::error::{Error, Result};

const PAUSES_MS: [u64; 4] = [100, 300, 900, 2700];
/// A request fails rather than wait longer than this for a `Retry-After`.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// The tries that one request has left.
pub(crate) struct Backoff(std::array::IntoIter<u64, 4>);

impl Default for Backoff {
    fn default() -> Self {
        Self(PAUSES_MS.into_iter())
    }
}

impl Backoff {
    /// How long to wait before the next try, unless this answer is final.
    pub(crate) fn pause_after(&mut self, response: &Response) -> Option<Duration> {
        let is_transient =
            matches!(response.status().as_u16(), 408 | 429 | 500 | 502..=504 | 520..);
        let pause = is_transient.then(|| self.0.next()).flatten()?;
        Some(retry_after(response).unwrap_or(Duration::from_millis(pause)))
    }

    /// Waits for the next try after a connection failed. Any other error, and the last, is returned.
    pub(crate) async fn after_error(&mut self, error: Error) -> Result<()> {
        let cause = match &error {
            Error::Unreachable { source, .. } => source.downcast_ref::<reqwest::Error>(),
            _ => None,
        };
        let pause = match cause {
            // A timeout has taken long already, so it is tried again only once.
            Some(cause) if cause.is_timeout() => self.0.nth(2),
            Some(cause) if !cause.is_builder() => self.0.next(),
            _ => None,
        };
        tokio::time::sleep(Duration::from_millis(pause.ok_or(error)?)).await;
        Ok(())
    }
}

/// It is a number of seconds or a date. More than an hour counts as an hour.
fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?.trim();
    let date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    Some(text.parse().ok().map(Duration::from_secs).or_else(date)?.min(Duration::from_secs(3600)))
}
