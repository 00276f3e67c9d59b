//! The host's side: one nftables table for all sandboxes, and forwarding.

use std::io;
use std::process::Stdio;
use std::sync::Arc;

use coppice_protocol::ranges::PRIVATE;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::policy::{Open, Site};
use crate::{Error, Step};

/// What the host's end of every link is called, followed by its slot.
pub(crate) const LINK_PREFIX: &str = "cop";

/// Declaring the table first makes deleting it safe whether or not it exists.
const REMOVE: &str = "table inet coppice\ndelete table inet coppice\n";

/// Each namespace refuses private ranges too. These rules hold even if its own are lost.
fn rules(site: &Site) -> String {
    let closed = PRIVATE.map(|net| net.to_string()).join(", ");
    // A range never opens the node's own ports.
    let (mut ports, mut ranges) = (String::new(), String::new());
    for Open { net, port, .. } in site.open.iter().filter(|open| open.local.is_none()) {
        let rule = format!(r#"iifname "cop*" ip daddr {net}"#);
        match port {
            Some(port) => {
                ports += &format!("{rule} meta l4proto {{ tcp, udp }} th dport {port} accept\n");
            }
            None => ranges += &format!("{rule} accept\n"),
        }
    }
    format!(
        r#"
table inet coppice {{
    chain refuse {{
        meta l4proto tcp reject with tcp reset
        reject with icmpx type admin-prohibited
    }}
    chain input {{
        type filter hook input priority -10
        {ports}
        iifname "cop*" jump refuse
    }}
    chain forward {{
        type filter hook forward priority -10
        iifname "cop*" oifname "cop*" jump refuse
        iifname "cop*" ct state invalid drop
        {ports}{ranges}
        iifname "cop*" ip daddr {{ {closed} }} jump refuse
        oifname "cop*" ct state != {{ established, related }} drop
    }}
    chain nat {{
        type nat hook postrouting priority 100
        iifname "cop*" masquerade
    }}
}}
"#
    )
}

/// Installs the rules in one transaction, replacing those of an earlier run.
pub(crate) async fn install(site: &Site) -> Result<(), Error> {
    nft(&format!("{REMOVE}{}", rules(site)))
        .await
        .step("install the firewall with `nft` (nftables)")?;
    std::fs::write("/proc/sys/net/ipv4/ip_forward", "1").step("turn on IP forwarding")?;
    // Docker and ufw drop forwarded packets by default. Our own table still filters them.
    if iptables(&["-S", "FORWARD"]).await.is_some_and(|rules| rules.contains("-P FORWARD DROP")) {
        for direction in ["-i", "-o"] {
            if pass_through("-C", direction).await.is_none() {
                pass_through("-I", direction).await;
            }
        }
    }
    Ok(())
}

/// Puts the rules back whenever they are gone, as after a reload of the host's own firewall.
pub(crate) async fn keep_installed(site: Arc<Site>) {
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        if matches!(crate::nftables::has_inet_table("coppice"), Ok(false)) {
            tracing::warn!("the nftables table `coppice` was removed; installing it again");
            if let Err(error) = install(&site).await {
                tracing::error!(error = coppice_protocol::error_chain(&error), "no firewall");
            }
        }
    }
}

pub(crate) async fn remove() -> Result<(), Error> {
    for direction in ["-i", "-o"] {
        pass_through("-D", direction).await;
    }
    nft(REMOVE).await.step("remove the firewall")
}

async fn pass_through(action: &str, direction: &str) -> Option<String> {
    iptables(&[action, "FORWARD", direction, &format!("{LINK_PREFIX}+"), "-j", "ACCEPT"]).await
}

/// What `iptables` printed, if it is installed and succeeded.
async fn iptables(args: &[&str]) -> Option<String> {
    let output = Command::new("iptables").arg("-w").args(args).output().await.ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

async fn nft(script: &str) -> io::Result<()> {
    let mut command = Command::new("nft");
    let mut child =
        command.args(["-f", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        stdin.write_all(script.as_bytes()).await?;
    }
    let output = child.wait_with_output().await?;
    if output.status.success() {
        return Ok(());
    }
    Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned()))
}
