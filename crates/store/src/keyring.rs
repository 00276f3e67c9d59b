//! Encrypts values for the catalog, with keys that are never in it.
//!
//! Each data folder makes a key when it first needs one. With a repository the key is stored there
//! too, where any other node that reads the catalog finds it. An encrypted value is the key's ID, a
//! colon, and in hex a nonce and what AES-256-GCM makes of the value.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_model::{Context, Error, Result, ids};
use coppice_repository::Repository;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use tokio::sync::{Mutex, OnceCell};

use crate::data_dir::DataDir;

pub struct Keyring {
    file: PathBuf,
    repository: Option<Arc<Repository>>,
    own: OnceCell<Vec<u8>>,
    /// By ID.
    others: Mutex<HashMap<String, Vec<u8>>>,
}

fn id_of(key: &[u8]) -> String {
    format!("{:.16}", ids::digest(key))
}

fn cipher(key: &[u8]) -> Result<LessSafeKey> {
    let key = UnboundKey::new(&AES_256_GCM, key).map_err(|_| "it does not have 32 bytes");
    key.map(LessSafeKey::new).step("use the key of the secrets")
}

impl Keyring {
    pub fn new(data_dir: &Path, repository: Option<Arc<Repository>>) -> Self {
        let (own, others) = Default::default();
        Self { file: data_dir.join("secrets-key"), repository, own, others }
    }

    /// Stores the folder's key in the repository, if there is one of each.
    pub async fn publish(&self) -> Result<()> {
        if self.file.exists() { self.own().await.map(drop) } else { Ok(()) }
    }

    async fn own(&self) -> Result<&Vec<u8>> {
        let open = async || {
            if !self.file.exists() {
                DataDir::replace_file(&self.file, &ids::random_bytes::<32>())?;
            }
            let key = std::fs::read(&self.file)?;
            if let Some(repository) = &self.repository {
                repository.put_key(&id_of(&key), key.clone()).await?;
            }
            std::io::Result::Ok(key)
        };
        self.own.get_or_try_init(open).await.step("store the key of the secrets")
    }

    async fn find(&self, id: &str) -> Result<LessSafeKey> {
        let mut known = self.others.lock().await;
        if !known.contains_key(id) {
            let key = match (std::fs::read(&self.file), &self.repository) {
                (Ok(key), _) if id_of(&key) == id => key,
                (_, Some(repository)) => {
                    repository.key(id).await.step("read a secret's key from the repository")?.into()
                }
                _ => {
                    let why =
                        "this data folder lacks the file secrets-key that it was encrypted with";
                    return Err(Error::Conflict(why.into()));
                }
            };
            known.insert(id.to_owned(), key);
        }
        cipher(&known[id])
    }

    /// The result opens only for the same `owner`.
    pub async fn seal(&self, owner: &str, value: &str) -> Result<String> {
        let (key, nonce) = (self.own().await?, ids::random_bytes::<NONCE_LEN>());
        let mut bytes = value.as_bytes().to_vec();
        cipher(key)?
            .seal_in_place_append_tag(
                Nonce::assume_unique_for_key(nonce),
                Aad::from(owner),
                &mut bytes,
            )
            .map_err(|_| "it is too long")
            .step("encrypt a secret")?;
        Ok(format!("{}:{}{}", id_of(key), hex::encode(nonce), hex::encode(bytes)))
    }

    pub async fn open(&self, owner: &str, sealed: &str) -> Result<String> {
        let (id, rest) = sealed.split_once(':').unwrap_or_default();
        let (key, mut bytes) = (self.find(id).await?, hex::decode(rest).unwrap_or_default());
        let value = bytes.split_first_chunk_mut().and_then(|(nonce, rest)| {
            key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(owner), rest).ok()
        });
        let text = value.map(|value| String::from_utf8_lossy(value).into());
        text.ok_or("it is damaged").step("decrypt a secret")
    }
}

#[cfg(test)]
mod tests {
    use coppice_repository::Location;

    use super::*;

    #[tokio::test]
    async fn a_value_opens_for_its_owner_on_any_node_with_the_repository() {
        let [first, second, shared] = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let sealed = Keyring::new(first.path(), None).seal("me", "hush").await.unwrap();
        let location = Location::Folder(shared.path().into());
        let repository = Arc::new(Repository::open(location, "a".into()).unwrap());
        repository.create().await.unwrap();
        let other = Keyring::new(second.path(), Some(repository.clone()));
        other.open("me", &sealed).await.unwrap_err();
        Keyring::new(first.path(), Some(repository)).publish().await.unwrap();
        assert_eq!(other.open("me", &sealed).await.unwrap(), "hush");
        other.open("you", &sealed).await.unwrap_err();
    }
}
