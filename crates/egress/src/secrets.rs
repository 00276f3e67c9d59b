//! A key's secrets. Their values are encrypted in the catalog, and only a gateway reads them.

use std::sync::Arc;

use coppice_catalog::Kind;
use coppice_model::{Error, Result, clock, ids, labels};
use coppice_protocol::api::StringMap;
use coppice_protocol::egress::{NewSecret, Secret, SecretUpdate};
use coppice_store::{Keyring, Store};
use hyper::header::HeaderValue;
use serde::{Deserialize, Serialize};

const ID_PREFIX: &str = "sec_";
/// What a placeholder begins with. A name or a random reference follows, and then `}`.
pub(crate) const OPENING: &str = "${e2b.secrets.";
/// A random reference is this, the secret's ID without its prefix, a dot and a token.
pub(crate) const RANDOM: &str = "v2.";
const MAX_VALUE: usize = 16 << 10;
const MAX_SECRETS: usize = 1000;
const MAX_METADATA: (usize, usize) = (32, 8192);

#[derive(Serialize, Deserialize)]
struct Stored {
    #[serde(flatten)]
    secret: Secret,
    sealed: String,
}

pub struct Secrets {
    pub(crate) store: Arc<Store>,
    pub(crate) keyring: Keyring,
}

fn check_metadata(metadata: Option<StringMap>) -> Result<Option<StringMap>> {
    metadata.iter().try_for_each(|it| labels::check_size("metadata", it, MAX_METADATA))?;
    Ok(metadata)
}

impl Secrets {
    /// A header has no white space at its ends, so the newline of a file that held it goes.
    async fn seal(&self, owner: &str, value: &str) -> Result<String> {
        let value = value.trim_start_matches('\u{feff}').trim();
        if value.is_empty() || value.len() > MAX_VALUE || HeaderValue::from_str(value).is_err() {
            return Err(Error::Invalid(format!(
                "a secret goes into a header, so it has 1 to {MAX_VALUE} bytes on one line"
            )));
        }
        self.keyring.seal(owner, value).await
    }

    async fn put(&self, owner: &str, stored: Stored) -> Result<Secret> {
        let (catalog, Secret { name, secret_id, .. }) = (&self.store.catalog, &stored.secret);
        catalog.put_resource((owner, Kind::Secret), [name, secret_id], &[], &stored).await?;
        Ok(catalog.sync().await.map(|()| stored.secret)?)
    }

    pub async fn create(&self, owner: &str, new: NewSecret) -> Result<Secret> {
        let name = new.name.to_lowercase();
        let is_plain = name.bytes().all(|it| it.is_ascii_alphanumeric() || b"._-".contains(&it));
        let is_reserved = name.starts_with(ID_PREFIX) || name.starts_with(RANDOM);
        if !is_plain || is_reserved || name.len() > 128 || name.trim_matches('.').is_empty() {
            return Err(Error::Invalid(format!(
                "a secret's name has 1 to 128 letters, digits, `.`, `_` and `-`, and begins with \
                 neither `{ID_PREFIX}` nor `{RANDOM}`"
            )));
        }
        let (metadata, sealed) =
            (check_metadata(new.metadata)?, self.seal(owner, &new.value).await?);
        let _alone = self.store.exclusive(format!("secrets {owner}")).await?;
        let all = self.list(owner).await?;
        if all.iter().any(|other| other.name == name) {
            return Err(Error::Conflict(format!("there is a secret `{name}` already")));
        } else if all.len() >= MAX_SECRETS {
            return Err(Error::Invalid(format!("a key may have {MAX_SECRETS} secrets")));
        }
        let (id, is_random, now) =
            (ids::id(), new.randomized_placeholder == Some(true), clock::now());
        let reference =
            if is_random { format!("{RANDOM}{id}.{:.32}", ids::token()) } else { name.clone() };
        let secret = Secret {
            secret_id: format!("{ID_PREFIX}{id}"),
            name,
            current_version: 1,
            metadata: metadata.unwrap_or_default(),
            created_at: now,
            updated_at: now,
            randomized_placeholder: is_random,
            placeholder: Some(format!("{OPENING}{reference}}}")),
        };
        self.put(owner, Stored { secret, sealed }).await
    }

    /// The earlier value is not kept.
    pub async fn update(&self, owner: &str, reference: &str, new: SecretUpdate) -> Result<Secret> {
        let (metadata, sealed) =
            (check_metadata(new.metadata)?, self.seal(owner, &new.value).await?);
        let _alone = self.store.exclusive(format!("secrets {owner}")).await?;
        let mut secret = self.info(owner, reference).await?;
        secret.metadata = metadata.unwrap_or(secret.metadata);
        (secret.current_version, secret.updated_at) =
            (secret.current_version.saturating_add(1), clock::now());
        let secret = self.put(owner, Stored { secret, sealed }).await?;
        Ok(Secret { placeholder: None, ..secret })
    }

    pub async fn remove(&self, owner: &str, reference: &str) -> Result<()> {
        let _alone = self.store.exclusive(format!("secrets {owner}")).await?;
        let (catalog, secret) = (&self.store.catalog, self.info(owner, reference).await?);
        Ok(catalog
            .remove_resource((owner, Kind::Secret), &secret.name)
            .await
            .and(catalog.sync().await)?)
    }

    /// By name.
    pub async fn list(&self, owner: &str) -> Result<Vec<Secret>> {
        let mut all: Vec<Secret> = self.store.catalog.resources((owner, Kind::Secret), "").await?;
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    /// By its ID or its name.
    pub async fn info(&self, owner: &str, reference: &str) -> Result<Secret> {
        let missing = || Error::NotFound(format!("there is no secret `{reference:.128}`"));
        self.find(owner, reference).await?.map(|stored| stored.secret).ok_or_else(missing)
    }

    async fn find(&self, owner: &str, reference: &str) -> Result<Option<Stored>> {
        let (catalog, key) = (&self.store.catalog, (owner, Kind::Secret));
        if !reference.starts_with(ID_PREFIX) {
            return Ok(catalog.resource(key, &reference.to_lowercase()).await?);
        }
        let mut found = catalog.resources::<Stored>(key, reference).await?.into_iter();
        Ok(found.find(|stored| stored.secret.secret_id == reference))
    }

    /// The present value of what stands between [`OPENING`] and `}`.
    pub(crate) async fn value(&self, owner: &str, reference: &str) -> Result<String> {
        let random = reference.strip_prefix(RANDOM).and_then(|rest| rest.split('.').next());
        let key = random.map_or_else(|| reference.to_owned(), |id| format!("{ID_PREFIX}{id}"));
        let placeholder = format!("{OPENING}{reference}}}").to_lowercase();
        match (self.find(owner, &key).await?, random) {
            (Some(it), _) if it.secret.placeholder == Some(placeholder) => {
                self.keyring.open(owner, &it.sealed).await
            }
            (_, Some(_)) => {
                Err(Error::Invalid("a rule has a random placeholder that is no secret's".into()))
            }
            (Some(it), None) => Err(Error::Invalid(format!(
                "a rule must name the secret `{}` by its own placeholder",
                it.secret.name
            ))),
            (None, None) => Err(Error::Invalid(format!(
                "a rule needs the secret `{reference:.128}`, and there is none"
            ))),
        }
    }
}
