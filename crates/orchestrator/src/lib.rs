//! The life cycle of sandboxes and templates.
//!
//! There is one way to start a VM from a snapshot (`instance`) and one way to make a snapshot of
//! a VM (`capture`). Create, pause, resume, fork, snapshot and rollback are compositions of the
//! two, and one task for each sandbox (`sandbox`) runs them one after another.

mod builds;
mod cache;
mod capture;
mod create;
mod data_dir;
mod drain;
mod error;
mod exec;
mod fold;
mod fork;
mod governor;
pub mod guest;
mod history;
mod host;
mod ids;
mod instance;
mod keys;
mod lifecycle;
mod link;
mod locks;
mod manifest;
mod member;
mod merge;
mod node;
mod page_cache;
mod parts;
mod pool;
mod record;
mod recover;
mod sandbox;
mod selection;
mod stages;
mod start;
mod steps;
mod store;
mod table;
mod templates;
mod tls;
mod usage;
mod volumes;

pub use coppice_catalog::Filter as TemplateFilter;
pub use coppice_store::Location;
pub use create::{Content, Create, From as StartFrom, Mount, Wanted};
pub use data_dir::DataDir;
pub use error::{Elsewhere, Error, Result};
pub use fork::Brood;
pub use governor::Rules;
pub use history::Webhooks;
pub use host::Host;
pub use ids::{digest, id as new_id};
pub use keys::{KEY_SETTING, OPERATOR, new_secret};
pub use lifecycle::Resume;
pub use link::{Body, Link, LinkError};
pub use manifest::{Manifest, Runtime};
pub use member::{Joining, Migrated, Peers, Report, migrate};
pub use node::{Config, Node};
pub use record::{Egress, Idempotency, Ingress, Phase, Policy, Record};
pub use selection::Selection;
pub use stages::{Stages, time_histogram};
pub use steps::STAGE_TARGET;
pub use store::{Safety, Snapshot, Storage};
pub use table::{Position, Status};
pub use templates::{Progress, Pushed, Reference, Size, Source, Template};
pub use usage::Visit;
pub use volumes::Volume;

/// Runs blocking work off the async threads.
async fn blocking<T, E>(
    work: impl FnOnce() -> std::result::Result<T, E> + Send + 'static,
) -> Result<T>
where
    T: Send + 'static,
    E: Into<Error> + Send + 'static,
{
    tokio::task::spawn_blocking(work).await?.map_err(Into::into)
}
