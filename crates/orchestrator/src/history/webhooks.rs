//! Posts each step in a sandbox's life to the operator's URLs, in order.

use std::time::Duration;

use coppice_protocol::records::Notice;
use reqwest::{Client, Url};
use ring::hmac;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::error::{Context, Error, Result};

const MAX_WAITING: usize = 10_000;
const TIME_LIMIT: Duration = Duration::from_secs(10);
/// The seconds before each attempt.
const ATTEMPTS: [u64; 5] = [0, 1, 3, 10, 30];

#[derive(Clone, Default)]
pub struct Webhooks {
    pub urls: Vec<String>,
    /// Signs each body, with HMAC-SHA256.
    pub secret: Option<String>,
}

impl Webhooks {
    pub(super) fn start(&self, chores: &mut JoinSet<()>) -> Result<Vec<mpsc::Sender<Notice>>> {
        let start = |text: &String| {
            let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
            let url = url.ok_or_else(|| {
                Error::Invalid(format!("the webhook `{text}` is not an HTTP URL"))
            })?;
            let client = coppice_http::client(|| Client::builder().timeout(TIME_LIMIT), &[]);
            let key = self
                .secret
                .as_ref()
                .map(|secret| hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()));
            let (sender, notices) = mpsc::channel(MAX_WAITING);
            chores.spawn(deliver(client.step("make an HTTP client")?, url, key, notices));
            Ok(sender)
        };
        self.urls.iter().map(start).collect()
    }
}

async fn deliver(
    client: Client,
    url: Url,
    key: Option<hmac::Key>,
    mut notices: mpsc::Receiver<Notice>,
) {
    'notices: while let Some(notice) = notices.recv().await {
        let body = serde_json::json!(notice).to_string();
        for pause in ATTEMPTS {
            tokio::time::sleep(Duration::from_secs(pause)).await;
            let mut request = client.post(url.clone()).header("content-type", "application/json");
            if let Some(key) = &key {
                let signature = hex::encode(hmac::sign(key, body.as_bytes()));
                request = request.header("x-coppice-signature", format!("sha256={signature}"));
            }
            if request
                .body(body.clone())
                .send()
                .await
                .is_ok_and(|answer| answer.status().is_success())
            {
                continue 'notices;
            }
        }
        tracing::warn!(
            host = url.host_str(),
            sandbox = notice.sandbox.sandbox_id,
            "a webhook failed; dropped a notice"
        );
    }
}
