//! Moves a single node's catalog and layers into a cluster.
//!
//! Layers go first, then records, and last the folder changes sides. Until then the node can start
//! as it was, and the move can be run again.

use std::fs::File;

use coppice_catalog::Catalog;
use coppice_layers::{LayerDir, LayerId};
use coppice_model::traffic::AUTHORITY_SETTING;
use coppice_model::{Context, Error, Record, Result};
use coppice_repository::{Location, Object, Repository};
use coppice_store::{DataDir, Keyring, Storage, open_repository};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::member::put_record;
use crate::membership::{self, Joining, KEY_SETTING, Membership, check_operator_key};

const COPIES_IN_FLIGHT: usize = 4;
/// Every node makes its own, and the cluster's stays.
const BASE: &str = "template default/base:default";

pub struct Migrated {
    pub node: String,
    pub layers: usize,
    pub sandboxes: usize,
}

/// `store` and the operator's `key` become the cluster's, if it has none yet.
pub async fn migrate(
    mut data_dir: DataDir,
    joining: &Joining,
    store: Option<Location>,
    key: &str,
) -> Result<Migrated> {
    let (folder, file) = (data_dir.path().to_owned(), data_dir.path().join("catalog.db"));
    if !file.exists() || Membership::read(&data_dir)?.is_some() {
        return Err(Error::Invalid(format!(
            "{} has no single node's catalog to move",
            folder.display()
        )));
    }
    membership::name(joining)?;
    let own = data_dir.open_catalog(None).await?;
    check_operator_key(&own, key).await?;
    let mut sandboxes: Vec<(Record, Vec<u8>)> = Vec::new();
    while let after = sandboxes.last().map_or("", |(last, _)| &last.id)
        && let page = own.sandboxes(after).await?
        && !page.is_empty()
    {
        sandboxes.extend(page);
    }
    if sandboxes.iter().any(|(record, _)| !record.is_paused()) {
        let why = "this folder has running sandboxes: start its node and drain it first";
        return Err(Error::Conflict(why.into()));
    }
    let shared = Catalog::connect(&joining.catalog).await?;
    check_operator_key(&shared, key).await?;
    let mut clashes = shared.clashes(&own).await?;
    clashes.retain(|name| name != BASE);
    // An earlier move may have been cut short, and the sandbox used since, on either side.
    for (record, _) in &sandboxes {
        let known = shared.held::<serde_json::Value>(&record.id).await?;
        let differs = known.is_some_and(|known| known.record != serde_json::json!(record));
        clashes.extend(differs.then(|| format!("sandbox {}", record.id)));
    }
    if !clashes.is_empty() {
        let names = clashes.join(", ");
        return Err(Error::Conflict(format!(
            "nothing was moved, since the cluster has others by these names: {names:.2000}"
        )));
    }
    let old = open_repository(&folder, &own, &Storage::default()).await?;
    let is_old =
        |place: &Location| old.iter().any(|it| it.location.to_string() == place.to_string());
    if store.as_ref().is_some_and(is_old)
        && let Some(id) = own.setting("id").await?
    {
        // A new cluster takes the repository over as it is.
        shared.setting_or("id", &id).await?;
    }
    let storage = Storage { repository: store, ..Storage::default() };
    let new = open_repository(&folder, &shared, &storage).await?;
    let new = new.ok_or("there is none").step("use the cluster's repository")?;
    let membership = Membership::enrol(&data_dir, &shared, joining).await?;

    let dir = LayerDir::open(folder.join("layers"))?;
    let (from, to) = ((&own, old.as_deref()), (&shared, &*new));
    let layers = own.used().await?;
    let copies: Vec<_> = layers.iter().map(|&layer| copy_layer(&dir, from, to, layer)).collect();
    let copied: Vec<_> = stream::iter(copies).buffered(COPIES_IN_FLIGHT).try_collect().await?;
    // Listed only now, or a long move's first objects would be freed before their records came.
    for (&layer, object) in layers.iter().zip(copied) {
        if let Some(Object { digest, size, stored_size }) = object {
            shared.put_object(layer, (digest, size, stored_size)).await?;
        }
    }
    shared.vouch(&layers).await?;
    Keyring::new(&folder, Some(new.clone())).publish().await?;
    shared.import(&own).await?;
    for (record, state) in &sandboxes {
        put_record(&shared, record, state).await?;
    }
    shared.setting_or(KEY_SETTING, key).await?;
    if let Some(authority) = own.setting(AUTHORITY_SETTING).await? {
        shared.setting_or(AUTHORITY_SETTING, &authority).await?;
    }
    membership.write(&data_dir)?;
    Ok(Migrated { node: membership.node, layers: layers.len(), sandboxes: sandboxes.len() })
}

/// Nothing for a layer that is read from a registry.
async fn copy_layer(
    dir: &LayerDir,
    (own, old): (&Catalog, Option<&Repository>),
    (shared, new): (&Catalog, &Repository),
    layer: LayerId,
) -> Result<Option<Object>> {
    let object = |(digest, size, stored_size)| Object { digest, size, stored_size };
    if let Some(row) = shared.object(layer).await? {
        shared.vouch(&[layer]).await?;
        return Ok(Some(object(row)));
    }
    let step = format!("copy layer {layer}");
    if let Some((old, object)) = old.zip(own.object(layer).await?.map(object)) {
        if old.location.to_string() != new.location.to_string() {
            shared.remove_garbage(&object.digest).await?;
            new.copy(old, &object).await.step(step)?;
        }
        return Ok(Some(object));
    }
    if !dir.is_whole(layer) && own.without_copy(&[layer]).await?.is_empty() {
        return Ok(None);
    }
    let digest = Repository::digest(dir, layer).await.step(&step)?;
    shared.remove_garbage(&digest).await?;
    let file = File::open(dir.file(layer)).step(&step)?;
    new.put(file, digest).await.map(Some).step(step)
}
