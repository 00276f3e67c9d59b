//! Gets sandboxes' packets past the host's other firewalls.
//!
//! Docker, ufw and many an `nftables.conf` drop forwarded packets by default, and what one table
//! drops no other can accept. So such a chain gets two rules that accept what comes from a sandbox
//! or goes to one. Our own table still filters those packets.

use std::{fs, io};

use serde::Deserialize;
use tokio::process::Command;

use crate::firewall::{LINK_PREFIX, nft};

const SWITCH: &str = "/proc/sys/net/ipv4/ip_forward";
/// Marks our rules in others' nftables chains.
const COMMENT: &str = "coppice";

pub(crate) fn turn_on() -> io::Result<()> {
    if fs::read(SWITCH)?.starts_with(b"1") { Ok(()) } else { fs::write(SWITCH, "1") }
}

pub(crate) fn has_legacy_filter() -> bool {
    fs::read_to_string("/proc/net/ip_tables_names").is_ok_and(|names| names.contains("filter"))
}

/// Adds the rules to each chain that needs them and lacks them.
pub(crate) async fn let_through() {
    if iptables(&["-S", "FORWARD"]).await.is_some_and(|rules| drops_the_rest(&rules)) {
        for direction in ["-i", "-o"] {
            if pass_through("-C", direction).await.is_none() {
                pass_through("-I", direction).await;
            }
        }
    }
    for chain in forward_chains().await.iter().filter(|chain| chain.policy == "drop") {
        if chain.our_rules().await.is_empty() {
            let insert = |side| {
                let rule = format!(r#"{side} "{LINK_PREFIX}*" accept comment "{COMMENT}""#);
                format!("insert rule {} {rule}\n", chain.path())
            };
            if let Err(error) = nft(&["iifname", "oifname"].map(insert).concat()).await {
                tracing::warn!(%error, "the chain `{}` drops guests' packets", chain.path());
            }
        }
    }
}

pub(crate) async fn withdraw() {
    for direction in ["-i", "-o"] {
        pass_through("-D", direction).await;
    }
    for chain in forward_chains().await {
        for handle in chain.our_rules().await {
            // A rule that stays matches nothing, since no sandbox is left.
            let _ = nft(&format!("delete rule {} handle {handle}\n", chain.path())).await;
        }
    }
}

/// Whether `iptables -S FORWARD` shows a policy or a rule that stops every packet that reaches it.
fn drops_the_rest(rules: &str) -> bool {
    let starts = ["-P FORWARD DROP", "-A FORWARD -j DROP", "-A FORWARD -j REJECT"];
    rules.lines().any(|line| starts.iter().any(|start| line.starts_with(start)))
}

async fn pass_through(action: &str, direction: &str) -> Option<String> {
    iptables(&[action, "FORWARD", direction, &format!("{LINK_PREFIX}+"), "-j", "ACCEPT"]).await
}

/// What `iptables` printed, if it is installed and succeeded.
async fn iptables(args: &[&str]) -> Option<String> {
    let output = Command::new("iptables").arg("-w").args(args).output().await.ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

/// A chain or a rule, as `nft --json` lists it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Listed {
    family: String,
    table: String,
    name: String,
    hook: String,
    policy: String,
    comment: String,
    handle: u64,
}

impl Listed {
    fn path(&self) -> String {
        format!("{} {} {}", self.family, self.table, self.name)
    }

    /// The handles of our rules in this chain.
    async fn our_rules(&self) -> Vec<u64> {
        let rules = list(&format!("chain {}", self.path()), "rule").await.into_iter();
        rules.filter(|rule| rule.comment == COMMENT).map(|rule| rule.handle).collect()
    }
}

/// The nftables chains that see forwarded IPv4, but for the one that `iptables` manages.
async fn forward_chains() -> Vec<Listed> {
    let mut chains = list("chains", "chain").await;
    chains.retain(|chain| {
        matches!(&*chain.family, "ip" | "inet")
            && chain.hook == "forward"
            && chain.table != "coppice"
            && chain.path() != "ip filter FORWARD"
    });
    chains
}

/// The objects of one `kind` in the answer to `nft list <what>`.
async fn list(what: &str, kind: &str) -> Vec<Listed> {
    let output = Command::new("nft").args(["--json", "list", what]).output().await;
    let printed = output.map(|output| output.stdout).unwrap_or_default();
    let printed: serde_json::Value = serde_json::from_slice(&printed).unwrap_or_default();
    let objects = printed["nftables"].as_array().into_iter().flatten();
    objects.filter_map(|object| Listed::deserialize(object.get(kind)?).ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::drops_the_rest;

    #[test]
    fn a_rule_against_one_destination_is_not_overridden() {
        let accepts = "-P FORWARD ACCEPT\n";
        assert!(!drops_the_rest(&format!("{accepts}-A FORWARD -d 203.0.113.1/32 -j DROP\n")));
        assert!(drops_the_rest(&format!("{accepts}-A FORWARD -j REJECT --reject-with x\n")));
        assert!(drops_the_rest("-P FORWARD DROP\n-A FORWARD -j ufw-before-forward\n"));
    }
}
