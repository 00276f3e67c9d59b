//! Checks a request for a sandbox. What the node does not do is refused, never ignored.

use std::ops::RangeInclusive;

use coppice_orchestrator::{Create, Policy};
use coppice_protocol::api::NewSandbox;
use serde_json::Value;

use crate::error::{ApiError, Result};

const RETENTION_SECONDS: RangeInclusive<u64> = 3600..=100 * 366 * 86400;
/// Linux passes a program no variable above 128 KiB, and little more than 2 MiB in all.
const MAX_VARIABLE: usize = 127 << 10;

pub(crate) fn check(request: NewSandbox, default_timeout: u32) -> Result<Create> {
    request.other.iter().try_for_each(|(field, value)| check_other(field, value))?;
    let env = request.env_vars.unwrap_or_default();
    for (name, value) in &env {
        let bad_name = name.is_empty() || name.contains(['=', '\0']);
        if bad_name || value.contains('\0') || name.len() + value.len() > MAX_VARIABLE {
            return Err(ApiError::invalid(format!(
                "envVars has {name:.64?}, but a variable needs a name without `=`, no NUL, and at \
                 most {MAX_VARIABLE} bytes"
            )));
        }
    }
    let policy = Policy {
        auto_pause: request.auto_pause.unwrap_or(false),
        auto_pause_disk_only: request.auto_pause_memory == Some(false),
        auto_resume: request.auto_resume.is_some_and(|resume| resume.enabled),
        retention_seconds: check_retention(request.paused_retention_seconds)?,
    };
    if policy.auto_pause_disk_only && (!policy.auto_pause || policy.auto_resume) {
        return Err(ApiError::invalid(
            "autoPauseMemory: false needs autoPause, and excludes autoResume",
        ));
    }
    Ok(Create {
        template: request.template_id,
        timeout: request.timeout.unwrap_or(default_timeout),
        metadata: request.metadata.unwrap_or_default(),
        env,
        policy,
        cpus: request.cpu_count,
        memory_mib: request.memory_mb,
        reboot: request.memory == Some(false),
    })
}

pub(crate) fn check_retention(seconds: Option<u64>) -> Result<Option<u64>> {
    if seconds.is_some_and(|seconds| !RETENTION_SECONDS.contains(&seconds)) {
        return Err(ApiError::invalid("pausedRetentionSeconds must be from 1 hour to 100 years"));
    }
    Ok(seconds)
}

/// Accepts a field only with a value that asks for what the node does anyway. Older SDKs send
/// their defaults.
fn check_other(field: &str, value: &Value) -> Result<()> {
    let is_empty = value.is_null()
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(serde_json::Map::is_empty);
    let accepted = match (field, value) {
        ("network", Value::Object(fields)) => {
            return fields.iter().try_for_each(|(k, v)| check_other(&format!("network.{k}"), v));
        }
        // The SDK starts the gateway itself, after the create.
        ("mcp", _) => value.is_object() || is_empty,
        (
            "secure"
            | "allow_internet_access"
            | "network.allowPublicTraffic"
            | "network.exposeLocalhostPorts",
            _,
        ) => value == true || value.is_null(),
        (
            "network" | "volumeMounts" | "iam" | "network.allowOut" | "network.denyOut"
            | "network.rules" | "network.httpsPorts",
            _,
        ) => is_empty,
        ("network.dnsServers" | "network.egressProxy" | "network.maskRequestHost", _) => {
            value.is_null()
        }
        _ => return Err(ApiError::invalid(format!("unknown field `{field:.64}`"))),
    };
    let refusal =
        || format!("`{field}` is not supported with the value {:.200}", value.to_string());
    accepted.then_some(()).ok_or_else(|| ApiError::invalid(refusal()))
}
