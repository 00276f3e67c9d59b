//! What the E2B SDKs and envd say to each other.

/// The guest port of envd's public routes.
pub const PORT: u16 = 49983;

/// The E2B envd release whose behaviour ours has. The SDKs turn features on by it.
pub const VERSION: &str = "0.6.13";
