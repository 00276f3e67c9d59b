//! The host's side: one nftables table for all sandboxes.

use std::io;
use std::process::Stdio;
use std::sync::Arc;

use coppice_protocol::error_chain;
use ipnet::Ipv4Net;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::policy::{Open, Site};
use crate::{Error, Step, forwarding, nftables};

/// What the host's end of every link is called, followed by its slot.
pub(crate) const LINK_PREFIX: &str = "cop";

/// Declaring the table first makes deleting it safe whether or not it exists.
const REMOVE: &str = "table inet coppice\ndelete table inet coppice\n";

/// Each namespace refuses closed ranges and limits connections too. These rules hold even if its
/// own are lost, or if a guest makes it forget a connection that the host still tracks, as with a
/// reset whose TTL ends between the two. The MSS is clamped because guests have an MTU of 1500,
/// and on a network with less the ICMP messages that would tell their peers are often filtered.
fn rules(site: &Site) -> String {
    // nft refuses a set whose ranges overlap.
    let closed: Vec<_> = Ipv4Net::aggregate(&site.closed).iter().map(Ipv4Net::to_string).collect();
    let closed = closed.join(", ");
    let (most, rate) = (site.connections, site.connection_rate());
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
    set opening {{ type iface_index; size 1048576; flags dynamic, timeout; timeout 1m; }}
    set connections {{ type iface_index; size 1048576; flags dynamic; }}
    chain limits {{
        update @opening {{ iif limit rate over {rate}/second burst {most} packets }} drop
        add @connections {{ iif ct count over {most} }} jump refuse
    }}
    chain arriving {{
        type filter hook input priority -9
        iifname "cop*" ct status & confirmed == 0 jump limits
    }}
    chain passing {{
        type filter hook forward priority -9
        iifname "cop*" ct status & confirmed == 0 jump limits
        iifname "cop*" tcp flags & (syn | rst) == syn tcp option maxseg size set rt mtu
        oifname "cop*" tcp flags & (syn | rst) == syn tcp option maxseg size set rt mtu
    }}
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
    forwarding::turn_on().step("turn on IP forwarding")?;
    forwarding::let_through().await;
    Ok(())
}

/// Puts back what a change to the host's own firewall has undone, such as a reload or `ufw enable`.
pub(crate) async fn keep_installed(site: Arc<Site>) {
    let mut examined = None;
    for second in 0u64.. {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        if matches!(nftables::has_inet_table("coppice"), Ok(false)) {
            tracing::warn!("the nftables table `coppice` was removed; installing it again");
            if let Err(error) = install(&site).await {
                tracing::error!(error = error_chain(&error), "no firewall");
            }
            continue;
        }
        // Another program may have turned forwarding off. A failure is tried again in a second.
        let _ = forwarding::turn_on();
        // Starting programs is costly, so do it only after a change. Legacy iptables counts none.
        let generation = nftables::generation().ok();
        if generation != examined || second % 5 == 0 && forwarding::has_legacy_filter() {
            examined = generation;
            forwarding::let_through().await;
        }
    }
}

pub(crate) async fn remove() -> Result<(), Error> {
    forwarding::withdraw().await;
    nft(REMOVE).await.step("remove the firewall")
}

pub(crate) async fn nft(script: &str) -> io::Result<()> {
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
