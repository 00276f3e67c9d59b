//! The library's settings.

use coppice_model::Size;

#[derive(Clone, Copy)]
pub struct Config {
    /// Of templates that name none.
    pub size: Size,
    /// How long an unused build step, booted image or upload is kept.
    pub cache_seconds: u32,
    /// How many builds of one key run at once, if not one for each core.
    pub builds: Option<std::num::NonZeroU16>,
}
