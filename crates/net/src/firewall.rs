//! The host's side: one nftables table for all sandboxes, and forwarding.

use std::io;
use std::process::Stdio;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::{Error, Step};

/// What the host's end of every link is called, followed by its slot.
pub(crate) const LINK_PREFIX: &str = "cop";

/// Declaring the table first makes deleting it safe whether or not it exists.
const REMOVE: &str = "table inet coppice\ndelete table inet coppice\n";

/// The one public address in `closed` is where Azure hosts answer their VMs.
const RULES: &str = r#"
table inet coppice {
    set closed {
        type ipv4_addr
        flags interval
        elements = { 0.0.0.0/8, 10.0.0.0/8, 100.64.0.0/10, 127.0.0.0/8, 169.254.0.0/16,
                     172.16.0.0/12, 192.0.0.0/24, 192.168.0.0/16, 198.18.0.0/15, 224.0.0.0/3,
                     168.63.129.16 }
    }
    chain refuse {
        meta l4proto tcp reject with tcp reset
        reject with icmpx type admin-prohibited
    }
    chain input {
        type filter hook input priority -10
        iifname "cop*" jump refuse
    }
    chain forward {
        type filter hook forward priority -10
        iifname "cop*" oifname "cop*" jump refuse
        iifname "cop*" ip daddr @closed jump refuse
        iifname "cop*" ct state invalid drop
        oifname "cop*" ct state != { established, related } drop
    }
    chain nat {
        type nat hook postrouting priority 100
        iifname "cop*" masquerade
    }
}
"#;

/// Installs the rules in one transaction, replacing those of an earlier run.
pub(crate) async fn install() -> Result<(), Error> {
    nft(&format!("{REMOVE}{RULES}")).await.step("install the firewall with `nft` (nftables)")?;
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
pub(crate) async fn keep_installed() {
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        if matches!(crate::netlink::has_inet_table("coppice"), Ok(false)) {
            tracing::warn!("the nftables table `coppice` was removed; installing it again");
            if let Err(error) = install().await {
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
