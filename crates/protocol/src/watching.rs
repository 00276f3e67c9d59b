//! What an operator watches. All of this is Coppice's own.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::StringMap;
use crate::builds::BuildInfo;

/// Names a request in the logs. One that has none is given one, and its answer has it too.
pub const REQUEST_ID_HEADER: &str = "x-request-id";
/// With the node's own key: the name of the key to act as.
pub const OWNER_HEADER: &str = "x-coppice-owner";

/// Nearest-rank percentiles.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Percentiles {
    pub p50: f64,
    pub p95: f64,
    pub p99: f64,
}

impl Percentiles {
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<_> = samples.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let [p50, p95, p99] = [50, 95, 99].map(|percent| {
            let rank = (sorted.len() * percent).div_ceil(100);
            sorted.get(rank.saturating_sub(1)).map_or(f64::NAN, |it| (it * 1e3).round() / 1e3)
        });
        Self { p50, p95, p99 }
    }
}

/// Each entry of `GET /node/stages`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Stage {
    pub operation: String,
    pub stage: String,
    pub count: u64,
    /// Of the latest 1,000.
    pub ms: Percentiles,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Activity {
    Running,
    /// It runs, and its envd does not answer.
    Unresponsive,
    Hibernated,
    Paused,
}

/// Each entry of `GET /overview`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Glance")]
pub struct SandboxOverview {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    pub owner: String,
    /// Its name, or else its ID.
    pub template: String,
    #[serde(rename = "parentSandboxID", skip_serializing_if = "Option::is_none")]
    pub parent_sandbox_id: Option<String>,
    #[serde(rename = "nodeID", skip_serializing_if = "Option::is_none")]
    pub node_id: Option<String>,
    pub state: Activity,
    #[schemars(with = "String")]
    pub started_at: Timestamp,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    pub metadata: StringMap,
}

/// Each entry of `GET /node/builds`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RecentBuild {
    pub owner: String,
    pub name: String,
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(flatten)]
    pub info: BuildInfo,
}

#[cfg(test)]
mod tests {
    use super::Percentiles;

    #[test]
    fn a_percentile_is_always_one_of_the_samples() {
        let hundred = Percentiles::of((1..=100).rev().map(f64::from));
        assert_eq!(hundred, Percentiles { p50: 50.0, p95: 95.0, p99: 99.0 });
        assert_eq!(Percentiles::of([3.0, 1.0, 2.0]), Percentiles { p50: 2.0, p95: 3.0, p99: 3.0 });
    }
}
