//! The rules inside a sandbox's namespace, sent over netlink so that no create waits for `nft`.
//!
//! ```text
//! query, answer (raw)   drop forged sources; DNS at the gateway and envd are not tracked
//! (first in each chain) a private network's packets keep their addresses, and pass the policy
//! divert (prerouting)   TCP that only a domain could allow goes to the gate, and with a gateway all TCP
//! egress (forward)      opened always > closed and not opened > allowed > denied
//!                       with a gateway, first what it bars, and then the rest in `ranges`
//! passing, arriving     the first packet of a guest's connection goes to `limits`
//! limits                too fast: drop, so that TCP tries again; too many open: refuse
//! refuse                log, then reset or reject
//! out (postrouting)     masquerade
//! ```
//!
//! No rule of the policy looks at the state of a connection, so a new policy ends those that it forbids.

use std::io;

use coppice_protocol::control::{self, GATEWAY, GUEST};
use coppice_protocol::envd;
use ipnet::Ipv4Net;

use crate::gate;
use crate::intercept::Bars;
use crate::namespace::{TAP, UPLINK};
use crate::netlink::{ACKED, INET, Netlink, REQUEST, attr, message, nest, text};
use crate::policy::{Policy, Site};

const SUBSYSTEM: u8 = 10;
const TABLE: &str = "coppice";
/// `NLM_F_CREATE | NLM_F_APPEND`
const ADD: u16 = 0xc00;
const TCP: u8 = 6;
const UDP: u8 = 17;
/// The group that refusals are logged to.
pub(crate) const LOG_GROUP: u16 = 0;

/// Expressions, encoded. All use register 1.
type Rule = Vec<u8>;

fn number(kind: u16, value: i32) -> Vec<u8> {
    attr(kind, &value.to_be_bytes())
}

fn expression(name: &str, data: &[Vec<u8>]) -> Rule {
    nest(1, &[text(1, name), nest(2, data)])
}

#[derive(Clone, Copy)]
enum Is {
    Equal = 0,
    Not = 1,
    AtMost = 3,
    AtLeast = 5,
}

fn compare(operator: Is, value: &[u8]) -> Rule {
    expression("cmp", &[number(1, 1), number(2, operator as i32), nest(3, &[attr(1, value)])])
}

fn meta(key: i32, operator: Is, value: &[u8]) -> Rule {
    [expression("meta", &[number(1, 1), number(2, key)]), compare(operator, value)].concat()
}

fn load(header: i32, offset: i32, len: i32) -> Rule {
    expression("payload", &[number(1, 1), number(2, header), number(3, offset), number(4, len)])
}

/// Keeps only these bits of what was loaded.
fn mask_of(bits: &[u8]) -> Rule {
    let len = i32::try_from(bits.len()).unwrap_or(0);
    let (mask, xor) = (nest(4, &[attr(1, bits)]), nest(5, &[attr(1, &vec![0; bits.len()])]));
    expression("bitwise", &[number(1, 1), number(2, 1), number(3, len), mask, xor])
}

/// The destination is in `net`, and has `port` if one is given.
fn to(net: Ipv4Net, port: Option<u16>) -> Rule {
    let address = [
        load(1 /* network */, 16, 4),
        compare(Is::AtLeast, &net.network().octets()),
        compare(Is::AtMost, &net.broadcast().octets()),
    ];
    let port =
        port.map(|port| [load(2 /* transport */, 2, 2), compare(Is::Equal, &port.to_be_bytes())]);
    address.into_iter().chain(port.into_iter().flatten()).flatten().collect()
}

fn verdict(parts: &[Vec<u8>]) -> Rule {
    expression("immediate", &[number(1, 0), nest(2, &[nest(2, parts)])])
}

fn goto(chain: &str) -> Rule {
    verdict(&[number(1, -4), text(2, chain)])
}

/// Bounds what a guest adds to the kernel's connection table. The node's own connections to the
/// guest are not counted, so a guest that has reached its limit still takes commands.
fn limits(site: &Site) -> Vec<(&'static str, Rule)> {
    let from_tap = meta(6 /* iifname */, Is::Equal, format!("{TAP}\0").as_bytes());
    let drop = verdict(&[number(1, 0)]);
    let is_udp = meta(16 /* l4proto */, Is::Equal, &[UDP]);
    let from_dns = [load(2 /* transport */, 0, 2), compare(Is::Equal, &53u16.to_be_bytes())];
    let notrack = expression("notrack", &[]);

    // The state `new` would also match every later packet of a flow that gets no answer.

    let count_first_packet = [
        from_tap.clone(),
        expression("ct", &[number(1, 1), number(2, 2 /* status */)]),
        mask_of(&8u32.to_ne_bytes() /* confirmed */),
        compare(Is::Equal, &[0; 4]),
        goto("limits"),
    ];
    let most = site.connections.to_be_bytes();
    let over_rate = [
        attr(1, &u64::from(site.connection_rate()).to_be_bytes()),
        attr(2 /* seconds */, &1u64.to_be_bytes()),
        attr(3 /* burst */, &most),
        number(5, 1 /* over */),
    ];
    let over_count = expression("connlimit", &[attr(1, &most), number(2, 1 /* over */)]);
    let is_forged = [from_tap, load(1 /* network */, 12, 4), compare(Is::Not, &GUEST.octets())];
    let mut rules = vec![
        ("query", [is_forged.concat(), drop.clone()].concat()),
        ("query", [is_udp.clone(), to(GATEWAY.into(), Some(53)), notrack.clone()].concat()),
        ("answer", [is_udp, from_dns.concat(), notrack.clone()].concat()),
        ("passing", count_first_packet.concat()),
        ("arriving", count_first_packet.concat()),
        ("limits", [expression("limit", &over_rate), drop].concat()),
        ("limits", [over_count, goto("refuse")].concat()),
    ];
    // Ending a namespace that has even one tracked connection goes through the host's whole table.
    for port in [control::PORT, envd::PORT] {
        let is_tcp = meta(16 /* l4proto */, Is::Equal, &[TCP]);
        let from_envd = [load(2 /* transport */, 0, 2), compare(Is::Equal, &port.to_be_bytes())];
        // A bare SYN from such a port is a connection of the guest's own, which must count.
        let has_ack_or_rst =
            [load(2 /* transport */, 13, 1), mask_of(&[0x14]), compare(Is::Not, &[0])];
        let to_node =
            [is_tcp.clone(), from_envd.concat(), to(GATEWAY.into(), None), has_ack_or_rst.concat()];
        rules.push(("query", [to_node.concat(), notrack.clone()].concat()));
        rules.push(("answer", [is_tcp, to(GUEST.into(), Some(port)), notrack.clone()].concat()));
    }
    rules
}

/// These come before all other rules of their chains.
fn private_networks(policy: &Policy) -> Vec<(&'static str, Rule)> {
    let (accept, drop) = (verdict(&[number(1, 1)]), verdict(&[number(1, 0)]));
    let from_tap = meta(6 /* iifname */, Is::Equal, format!("{TAP}\0").as_bytes());
    let mut rules = Vec::new();
    for member in &policy.networks {
        let within = to(member.address.trunc(), None);
        let is_own =
            [load(1 /* network */, 12, 4), compare(Is::Equal, &member.address.addr().octets())];
        let outgoing = [from_tap.clone(), within.clone()].concat();
        rules.push(("query", [outgoing.clone(), is_own.concat(), accept.clone()].concat()));
        rules.push(("query", [outgoing, drop.clone()].concat()));
        // Without its link to the hub, as while the node restarts, the default route would take it.
        let leaves = meta(7 /* oifname */, Is::Equal, format!("{UPLINK}\0").as_bytes());
        rules.push(("egress", [within.clone(), leaves, drop.clone()].concat()));
        for chain in ["divert", "egress", "out"] {
            rules.push((chain, [within.clone(), accept.clone()].concat()));
        }
    }
    rules
}

fn rules(site: &Site, policy: &Policy) -> Vec<(&'static str, Rule)> {
    let accept = verdict(&[number(1, 1)]);
    let then = |test: Rule, action: &Rule| [test, action.clone()].concat();
    let is_tcp = meta(16 /* l4proto */, Is::Equal, &[TCP]);
    let inwards = meta(6 /* iifname */, Is::Not, format!("{TAP}\0").as_bytes());
    let opened = |always| {
        let open = site.open.iter().filter(move |open| open.always == always);
        open.map(|open| to(open.net, open.port))
    };
    let passed = || std::iter::once(inwards.clone()).chain(opened(true));
    let has_servers =
        !policy.domains.is_empty() && policy.gateway.iter().all(|it| it.bars() != Bars::All);
    let servers =
        || policy.name_servers.iter().filter(|_| has_servers).map(|&it| to(it.into(), Some(53)));
    let allowed = || policy.allow.iter().map(|&net| to(net, None)).chain(servers());
    let denied = || policy.deny.iter().map(|&net| to(net, None));

    let log = [attr(1, &LOG_GROUP.to_be_bytes()), number(3, 64), attr(4, &1u16.to_be_bytes())];
    let mut rules = vec![
        ("out", expression("masq", &[])),
        ("refuse", expression("log", &log)),
        ("refuse", then(is_tcp.clone(), &expression("reject", &[number(1, 1 /* reset */)]))),
        ("refuse", expression("reject", &[number(1, 0), attr(2, &[13 /* prohibited */])])),
    ];
    let mut add = |chain, tests: &mut dyn Iterator<Item = Rule>, action: Rule| {
        rules.extend(tests.map(|test| (chain, then(test, &action))));
    };
    if let Some(gateway) = &policy.gateway {
        // A TCP packet that gets this far is of a connection from before the gateway.
        let is_quic =
            [meta(16 /* l4proto */, Is::Equal, &[UDP]), to(Ipv4Net::default(), Some(443))];
        let barred = match gateway.bars() {
            Bars::Nothing => vec![is_tcp.clone()],
            Bars::Quic => vec![is_tcp.clone(), is_quic.concat()],
            Bars::AllButDns | Bars::All => vec![Rule::new()],
        };
        add("egress", &mut std::iter::once(inwards.clone()), accept.clone());
        add("egress", &mut servers(), goto("ranges"));
        add("egress", &mut barred.into_iter(), goto("refuse"));
        add("egress", &mut std::iter::once(Rule::new()), goto("ranges"));
    }
    // A chain more would cost every create a little, so only a gateway's rules have it.
    let ranges = if policy.gateway.is_some() { "ranges" } else { "egress" };
    add(ranges, &mut passed(), accept.clone());
    add(ranges, &mut opened(false), goto("policy"));
    add(ranges, &mut site.closed.iter().map(|&net| to(net, None)), goto("refuse"));
    add(ranges, &mut std::iter::once(Rule::new()), goto("policy"));
    add("policy", &mut allowed(), accept.clone());
    add("policy", &mut denied(), goto("refuse"));
    let port = [number(1, 1), nest(2, &[attr(1, &gate::PORT.to_be_bytes())])];
    let divert = [is_tcp, expression("immediate", &port), expression("redir", &[number(1, 1)])];
    if policy.gateway.is_some() {
        add(
            "divert",
            &mut [inwards.clone(), to(GATEWAY.into(), Some(53))].into_iter().chain(servers()),
            accept,
        );
        add("divert", &mut std::iter::once(Rule::new()), divert.concat());
    } else if !policy.domains.is_empty() {
        add("divert", &mut passed().chain(allowed()).chain([to(GATEWAY.into(), None)]), accept);
        add("divert", &mut denied(), divert.concat());
    }
    rules
}

/// Replaces the rules of the socket's namespace, in one transaction.
pub(crate) fn apply(socket: &Netlink, site: &Site, policy: &Policy) -> io::Result<()> {
    let request = |kind: u8, flags, parts: &[Vec<u8>]| {
        let parts = [vec![INET, 0, 0, 0], text(1, TABLE), parts.concat()];
        message(u16::from_be_bytes([SUBSYSTEM, kind]), REQUEST | flags, &parts)
    };
    let hook = |kind, hook, priority| {
        [nest(4, &[number(1, hook), number(2, priority)]), text(7, kind)].concat()
    };
    let chains = [
        ("divert", hook("nat", 0, -100)),
        ("egress", hook("filter", 2, 0)),
        ("out", hook("nat", 4, 100)),
        ("query", hook("filter", 0, -300)),
        ("answer", hook("filter", 3, -300)),
        // After `egress`, so that what the policy refuses uses up nothing.
        ("passing", hook("filter", 2, 10)),
        ("arriving", hook("filter", 1, 0)),
        ("limits", Vec::new()),
        ("policy", Vec::new()),
        ("refuse", Vec::new()),
    ];
    let edge = |kind| message(kind, REQUEST, &[vec![0, 0, 0, SUBSYSTEM]]);
    let table = |flags| request(0 /* new table */, 0x400 | flags, &[]);
    let mut batch = vec![edge(0x10), table(0), request(8 /* delete rules */, 0, &[])];
    let chains = chains.into_iter().chain(policy.gateway.iter().map(|_| ("ranges", Vec::new())));
    batch.extend(chains.map(|(name, hook)| request(3 /* chain */, 0x400, &[text(3, name), hook])));
    let rule = |(chain, rule)| request(6 /* rule */, ADD, &[text(2, chain), nest(4, &[rule])]);
    let all = [private_networks(policy), rules(site, policy), limits(site)];
    batch.extend(all.into_iter().flatten().map(rule));
    // Errors come before the one acknowledgement that is asked for.
    batch.extend([table(ACKED), edge(0x11)]);
    socket.send(&batch.concat())
}

/// Whether nftables has `table inet <name>` in the calling thread's namespace.
pub(crate) fn has_inet_table(name: &str) -> io::Result<bool> {
    let parts = [vec![1, 0, 0, 0], text(1, name)];
    let get = message(u16::from_be_bytes([SUBSYSTEM, 1]), REQUEST, &parts);
    match Netlink::filter()?.send(&get) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        answer => answer.map(|()| true),
    }
}

/// A number that changes with each change to nftables in the calling thread's namespace.
pub(crate) fn generation() -> io::Result<u16> {
    let get = message(u16::from_be_bytes([SUBSYSTEM, 16]), REQUEST, &[vec![0; 4]]);
    let [_, _, high, low] = Netlink::filter()?.ask(&get)?;
    Ok(u16::from_be_bytes([high, low]))
}
