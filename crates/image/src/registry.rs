//! A client for one repository of an OCI registry.

use std::collections::HashMap;

use reqwest::header::{ACCEPT, WWW_AUTHENTICATE};
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;

use crate::access::{Access, Bounds, Fetcher, unreachable};
use crate::credentials::Credentials;
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::manifest::{self, Document, MAX_DOCUMENT, MAX_NESTING, Manifest};
use crate::reference::Reference;

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

enum Authorization {
    None,
    Basic,
    Bearer(String),
}

pub struct Registry {
    client: Client,
    bounds: Bounds,
    reference: Reference,
    credentials: Option<Credentials>,
    authorization: Authorization,
}

impl Registry {
    pub fn new(reference: Reference, access: Access) -> Result<Self> {
        let Fetcher { client, bounds } = Fetcher::new(&reference.origin, &access)?;
        let (credentials, authorization) = (access.credentials, Authorization::None);
        Ok(Self { client, bounds, reference, credentials, authorization })
    }

    /// The manifest of the referenced image for this machine.
    pub async fn manifest(&mut self) -> Result<Manifest> {
        let mut digest = self.reference.digest;
        for _ in 0..=MAX_NESTING {
            let name = digest.map_or_else(|| self.reference.tag.clone(), String::from);
            let what = format!("image {}", self.reference);
            let response = self.get(&format!("manifests/{name}"), MANIFEST_TYPES, &what).await?;
            let bytes = self.body(response, "the manifest").await?;
            digest.map_or(Ok(()), |digest| digest.verify("the manifest", Digest::of(&bytes)))?;
            match Document::parse(&bytes)? {
                Document::Index(entries) => digest = Some(manifest::choose(&entries)?.digest),
                Document::Manifest(manifest) => return Ok(manifest),
            }
        }
        Err(Error::invalid("the image's indexes are nested too deeply"))
    }

    pub async fn config(&mut self, digest: Digest) -> Result<Vec<u8>> {
        let response = self.blob(digest).await?;
        let bytes = self.body(response, "the configuration").await?;
        digest.verify("the configuration", Digest::of(&bytes)).map(|()| bytes)
    }

    /// Starts a download, which the caller verifies.
    pub async fn blob(&mut self, digest: Digest) -> Result<Response> {
        self.get(&format!("blobs/{digest}"), "*/*", &format!("blob {digest}")).await
    }

    pub fn failed(&self, error: reqwest::Error) -> Error {
        unreachable(&self.reference.registry, error)
    }

    /// Authenticates when challenged, which also replaces an expired token.
    async fn get(&mut self, path: &str, accept: &str, what: &str) -> Result<Response> {
        let url = format!("{}v2/{}/{path}", self.reference.origin, self.reference.repository);
        let mut response = self.send(&url, accept).await?;
        // Only the registry may ask for credentials, not a server that it redirects to.
        if response.status() == StatusCode::UNAUTHORIZED
            && response.url().origin() == self.reference.origin.origin()
        {
            self.authorization = self.answer(&response).await?;
            response = self.send(&url, accept).await?;
        }
        let registry = &self.reference.registry;
        match (response.status(), &self.authorization) {
            (StatusCode::OK, _) => Ok(response),
            (StatusCode::NOT_FOUND, _) => {
                Err(Error::NotFound(format!("the registry {registry} has no {what}")))
            }
            // Registries with tokens answer alike for what is private and what is missing.
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, Authorization::Bearer(_)) => {
                let message = format!("the registry {registry} has no {what}, or denies access");
                Err(Error::NotFound(message))
            }
            _ => Err(self.refusal(response).await),
        }
    }

    async fn send(&self, url: &str, accept: &str) -> Result<Response> {
        let request = self.client.get(url).header(ACCEPT, accept);
        let request = match &self.authorization {
            Authorization::None => request,
            Authorization::Basic => self.with_credentials(request),
            Authorization::Bearer(token) => request.bearer_auth(token),
        };
        request.send().await.map_err(|error| self.failed(error))
    }

    fn with_credentials(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.credentials {
            Some(Credentials { username, password }) => {
                request.basic_auth(username, Some(password))
            }
            None => request,
        }
    }

    async fn answer(&self, challenge: &Response) -> Result<Authorization> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }

        let headers = challenge.headers().get_all(WWW_AUTHENTICATE);
        let bearer = headers.iter().find_map(|value| bearer_parameters(value.to_str().ok()?));
        let Some(parameters) = bearer else { return Ok(Authorization::Basic) };
        let realm = parameters.get("realm").and_then(|realm| Url::parse(realm).ok());
        let realm = realm.filter(|realm| self.bounds.check(realm).is_ok());
        let mut realm = realm
            .ok_or_else(|| self.misbehaved("it names no HTTPS token service that may be used"))?;
        let scope = format!("repository:{}:pull", self.reference.repository);
        let service = parameters.get("service").map(|service| ("service", service));
        realm.query_pairs_mut().extend_pairs(service).append_pair("scope", &scope);

        let request = self.with_credentials(self.client.get(realm));
        let response = request.send().await.map_err(|error| self.failed(error))?;
        if !response.status().is_success() {
            return Err(self.refusal(response).await);
        }
        let grant = serde_json::from_slice::<Grant>(&self.body(response, "the token").await?).ok();
        let token = grant.and_then(|it| it.token.filter(|it| !it.is_empty()).or(it.access_token));
        token.map(Authorization::Bearer).ok_or_else(|| self.misbehaved("it granted no token"))
    }

    async fn body(&self, mut response: Response, what: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| self.failed(error))? {
            bytes.extend(chunk);
            if bytes.len() as u64 > MAX_DOCUMENT {
                return Err(manifest::too_large(what));
            }
        }
        Ok(bytes)
    }

    async fn refusal(&self, response: Response) -> Error {
        let status = response.status();
        if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            let cause = match &self.credentials {
                Some(it) => format!("refused the credentials of {:?}", it.username),
                None => "needs credentials".into(),
            };
            return Error::invalid(format!("the registry {} {cause}", self.reference.registry));
        }
        let body = self.body(response, "the answer").await.unwrap_or_default();
        let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let detail = body["errors"][0]["message"].as_str().map(|text| format!(" ({text:.300})"));
        self.misbehaved(&format!("it answered {status}{}", detail.unwrap_or_default()))
    }

    fn misbehaved(&self, how: &str) -> Error {
        Error::Unreachable { registry: self.reference.registry.clone(), source: how.into() }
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
