//! The archives that builds copy from. Each owner has a folder of them, named by the client's hash.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use coppice_machine::Body;
use coppice_model::{Context, Error, Result, clock};
use coppice_tasks::blocking;
use http_body_util::BodyExt;
use ring::hmac;
use tokio::io::AsyncWriteExt;

use super::Builds;

const MAX_UPLOAD: u64 = 32 << 30;
/// How long a ticket is good for.
const TICKET_SECONDS: u32 = 24 * 3600;
/// An upload outlasts the builds that were told it is there, however short the cache's time.
const KEPT_AT_LEAST: u32 = 6 * 3600;

impl Builds {
    fn upload_path(&self, owner: &str, hash: &str) -> Result<PathBuf> {
        if !(1..=128).contains(&hash.len())
            || !hash.bytes().all(|byte| byte.is_ascii_alphanumeric())
        {
            return Err(Error::Invalid(
                "the hash of an upload has up to 128 letters and digits".into(),
            ));
        }
        Ok(self.uploads.join(format!("{owner}.{hash}")))
    }

    /// Opening one counts as a use.
    pub(super) fn open_upload(&self, owner: &str, hash: &str) -> Result<File> {
        let file = File::open(self.upload_path(owner, hash)?);
        let file = file.and_then(|file| file.set_modified(SystemTime::now()).map(|()| file));
        file.map_err(|_| Error::NotFound(format!("the files {hash} have not been uploaded")))
    }

    /// Whether the upload is there, and a ticket with which anyone can supply it.
    pub fn upload_ticket(&self, owner: &str, hash: &str) -> Result<(bool, String)> {
        self.upload_path(owner, hash)?;
        let claim = format!("{owner}.{hash}.{}", clock::after(TICKET_SECONDS).as_second());
        let signature = hex::encode(hmac::sign(&self.ticket_key, claim.as_bytes()));
        Ok((self.open_upload(owner, hash).is_ok(), format!("{claim}.{signature}")))
    }

    pub async fn upload(&self, ticket: &str, length: Option<u64>, mut body: Body) -> Result<()> {
        self.booter.capacity.ensure_disk_room()?;
        let signed = |(claim, signature): &(&str, &str)| {
            hex::decode(signature)
                .is_ok_and(|tag| hmac::verify(&self.ticket_key, claim.as_bytes(), &tag).is_ok())
        };
        let claim = ticket.rsplit_once('.').filter(signed).map_or("", |(claim, _)| claim);
        let path = match claim.split('.').collect::<Vec<_>>()[..] {
            [owner, hash, end]
                if end.parse().is_ok_and(|end: i64| end > clock::now().as_second()) =>
            {
                self.upload_path(owner, hash)?
            }
            _ => {
                return Err(Error::NotFound(
                    "this upload link has expired, or is not the node's".into(),
                ));
            }
        };
        let too_large = || Error::TooLarge(format!("an upload may have {} GiB", MAX_UPLOAD >> 30));
        if length.is_some_and(|length| length > MAX_UPLOAD) {
            return Err(too_large());
        }
        const STEP: &str = "store the upload";
        let (file, unfinished) =
            tempfile::NamedTempFile::new_in(&self.uploads).step(STEP)?.into_parts();
        let (mut file, mut size) =
            (tokio::io::BufWriter::with_capacity(1 << 20, tokio::fs::File::from_std(file)), 0);
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|_| Error::Invalid("the upload was cut short".into()))?;
            let data = frame.into_data().unwrap_or_default();
            size += data.len() as u64;
            if size > MAX_UPLOAD {
                return Err(too_large());
            }
            file.write_all(&data).await.step(STEP)?;
        }
        file.flush().await.step(STEP)?;
        // Or a power cut could leave half of it under its name.
        file.get_ref().sync_data().await.step(STEP)?;
        unfinished.persist(path).step(STEP)
    }

    pub(super) async fn expire_uploads(&self) -> Result<()> {
        let folder = self.uploads.clone();
        let kept = Duration::from_secs(self.config.cache_seconds.max(KEPT_AT_LEAST).into());
        let remove_if_old = move |entry: fs::DirEntry| {
            let age = entry.metadata()?.modified()?.elapsed().unwrap_or_default();
            if age > kept { fs::remove_file(entry.path()) } else { Ok(()) }
        };
        let expire = move || {
            fs::read_dir(folder)?.try_for_each(|entry| match remove_if_old(entry?) {
                // An upload that ends gives its file another name.
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                result => result,
            })
        };
        blocking(move || expire().step("remove old uploads")).await
    }
}
