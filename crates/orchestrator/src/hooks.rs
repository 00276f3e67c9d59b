//! The operator's hooks: a server that is asked before each VM of a sandbox starts, and told when
//! it ends. `docs/hooks.md` has the requests.

use std::time::Duration;

use coppice_model::{Context, Error, Record, Result, boot_args};
use coppice_net::Namespace;
use coppice_protocol::api::JsonMap;
use coppice_protocol::error_chain;
use reqwest::{Client, Url};
use serde::Deserialize;
use serde_json::{Value, json};

const TIME_LIMIT: Duration = Duration::from_secs(5);
const MAX_ANSWER: usize = 1 << 20;
/// The server keeps them in memory for every sandbox.
const MAX_PARAMS: usize = 64 << 10;

#[derive(Clone)]
pub struct Hooks {
    client: Client,
    url: Url,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Answer {
    extra_boot_args: Option<String>,
    custom_extension_params: Option<JsonMap>,
}

pub(crate) fn check_params(params: JsonMap) -> Result<JsonMap> {
    let large = || Error::Invalid(format!("customExtensionParams may have {MAX_PARAMS} bytes"));
    (json!(params).to_string().len() <= MAX_PARAMS).then_some(params).ok_or_else(large)
}

impl Hooks {
    pub fn new(url: &str) -> Result<Self> {
        let parsed = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = parsed
            .ok_or_else(|| Error::Invalid(format!("the hooks' `{url}` is not an HTTP URL")))?;
        let client = coppice_http::client(|| Client::builder().timeout(TIME_LIMIT), &[]);
        Ok(Self { client: client.step("make an HTTP client")?, url })
    }

    /// Returns the words that a fresh start is to add to the kernel's command line.
    pub(crate) async fn start(
        &self,
        record: &Record,
        is_fresh: bool,
        namespace: &Namespace,
    ) -> Result<String> {
        let address = namespace.address().step("find the address of a namespace")?;
        let more = json!({"networkNamespacePath": namespace.path(), "hostInteractionIp": address});
        let answer =
            self.call(if is_fresh { "start-fresh" } else { "start-resume" }, record, more).await?;
        let args = answer.extra_boot_args.filter(|_| is_fresh).unwrap_or_default();
        boot_args::check(&args).map_err(|error| Error::Upstream(format!("the hook's {error}")))
    }

    /// `record` has the parameters with `patch` applied. The hook may answer with others.
    pub(crate) async fn patch_params(
        &self,
        record: &Record,
        patch: &JsonMap,
    ) -> Result<Option<JsonMap>> {
        let answer = self.call("patch-params", record, json!({"patch": patch})).await?;
        answer.custom_extension_params.map(check_params).transpose()
    }

    /// A failure is only logged.
    pub(crate) async fn stop(&self, record: &Record) {
        if record.instance.is_some() {
            let _ = self.call("stop", record, json!({})).await;
        }
    }

    async fn call(&self, hook: &str, record: &Record, mut body: Value) -> Result<Answer> {
        body["sandboxId"] = json!(record.id);
        body["sandboxInstanceId"] = json!(record.instance);
        body["customExtensionParams"] = json!(record.extension_params.clone().unwrap_or_default());
        let mut url = self.url.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(["sandbox-hook", hook]);
        }
        // Its URL may hold a secret, and its callers are not the operator.
        let broken = |error: reqwest::Error| error_chain(&error.without_url());
        let ask = async {
            let mut response = self.client.post(url).json(&body).send().await.map_err(broken)?;
            let mut answer = Vec::new();
            while let Some(chunk) = response.chunk().await.map_err(broken)? {
                answer.extend(chunk);
                if answer.len() > MAX_ANSWER {
                    return Err("its answer is too long".to_owned());
                }
            }
            let (status, text) = (response.status(), String::from_utf8_lossy(&answer));
            match text.trim_start().starts_with('{') {
                _ if !status.is_success() => Err(format!("it answered {status}: {text:.300}")),
                true => serde_json::from_str(&text)
                    .map_err(|error| format!("its answer is malformed: {error}")),
                false => Ok(Answer::default()),
            }
        };
        ask.await.map_err(|why| {
            tracing::warn!(sandbox = record.id, hook, why, "a hook failed");
            Error::Upstream(format!("the operator's hook {hook} failed: {why}"))
        })
    }
}
