//! The HTTP API and the sandbox proxy.
