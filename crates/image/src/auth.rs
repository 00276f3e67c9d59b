//! Answers a registry's challenge, with a password or with a token from its token service.

use std::collections::HashMap;
use std::time::Duration;

use reqwest::header::WWW_AUTHENTICATE;
use reqwest::{RequestBuilder, Response, Url};
use serde::Deserialize;
use tokio::task::spawn_blocking;

use crate::credentials::{Credentials, docker_credentials};
use crate::error::Result;
use crate::registry::Registry;
use crate::retry::{Backoff, LONGEST_WAIT};

/// The client of a push has no limit of its own.
const TOKEN_LIMIT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Authorization {
    pub credentials: Option<Credentials>,
    pub token: Option<String>,
}

impl Authorization {
    pub fn sign(&self, request: RequestBuilder) -> RequestBuilder {
        match (&self.token, &self.credentials) {
            (Some(token), _) => request.bearer_auth(token),
            (None, Some(it)) => request.basic_auth(&it.username, Some(&it.password)),
            (None, None) => request,
        }
    }
}

impl Registry {
    pub(crate) async fn answer(&self, challenge: &Response) -> Result<Authorization> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }

        let login = Authorization { credentials: self.credentials().await?, token: None };
        let headers = challenge.headers().get_all(WWW_AUTHENTICATE);
        let bearer = headers.iter().find_map(|value| bearer_parameters(value.to_str().ok()?));
        let Some(parameters) = bearer else { return Ok(login) };
        let realm = parameters.get("realm").and_then(|realm| Url::parse(realm).ok());
        let realm = realm.filter(|realm| self.bounds.check(realm).is_ok());
        let realm = realm
            .ok_or_else(|| self.misbehaved("it names no HTTPS token service that may be used"))?;
        let actions = if self.is_pushing { "pull,push" } else { "pull" };
        let scope = format!("repository:{}:{actions}", self.reference.repository);
        let mut fields = vec![("scope", scope.as_str())];
        fields.extend(parameters.get("service").map(|service| ("service", service.as_str())));

        let refresh_token = login.credentials.as_ref().and_then(Credentials::identity_token);
        if let Some(token) = refresh_token {
            fields.extend([("grant_type", "refresh_token"), ("client_id", "coppice")]);
            fields.push(("refresh_token", token));
        }
        let mut backoff = Backoff::default();
        let response = loop {
            let request = match refresh_token {
                Some(_) => self.client.post(realm.clone()).form(&fields),
                None => login.sign(self.client.get(realm.clone()).query(&fields)),
            };
            match self.send(request.timeout(TOKEN_LIMIT)).await {
                Err(error) => backoff.after_error(error).await?,
                Ok(response) => match backoff.pause_after(&response) {
                    Some(pause) if pause <= LONGEST_WAIT => tokio::time::sleep(pause).await,
                    _ => break response,
                },
            }
        };
        if !response.status().is_success() {
            return Err(self.refusal(response, &login).await);
        }
        let grant = serde_json::from_slice::<Grant>(&self.body(response, "the token").await?).ok();
        let token = grant.and_then(|it| it.token.filter(|it| !it.is_empty()).or(it.access_token));
        let token = token.ok_or_else(|| self.misbehaved("it granted no token"))?;
        Ok(Authorization { token: Some(token), ..login })
    }

    /// The node's own are looked up for each challenge, since a helper's passwords expire.
    async fn credentials(&self) -> Result<Option<Credentials>> {
        if self.access.credentials.is_some() || !self.access.is_operator {
            return Ok(self.access.credentials.clone());
        }
        let name = self.reference.in_full();
        spawn_blocking(move || docker_credentials(&name)).await?
    }
}

/// The parameters of `Bearer name="value",name=value`.
fn bearer_parameters(challenge: &str) -> Option<HashMap<String, String>> {
    let (scheme, mut rest) = challenge.split_once(' ')?;
    let mut parameters = HashMap::new();
    while let Some((name, tail)) = rest.split_once('=') {
        let (value, tail) = match tail.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => tail.split_once(',').unwrap_or((tail, "")),
        };
        parameters.insert(name.trim_matches([' ', ',']).to_ascii_lowercase(), value.into());
        rest = tail;
    }
    scheme.eq_ignore_ascii_case("bearer").then_some(parameters)
}
