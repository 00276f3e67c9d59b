//! A domain rule allows what a label-by-label comparison does. The input is `RULE\nNAME`.

use coppice_net::Policy;
use coppice_net::fuzzing::{allows_name, canonical, is_host_name};

pub fn run(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let Some((rule, asked)) = text.split_once('\n') else { return false };
    let name = canonical(asked);
    assert_eq!(canonical(&name), name);
    let Ok(policy) = Policy::parse(&[rule.into()], &["0.0.0.0/0".into()], &[]) else {
        return false;
    };
    let (rule, asked) = (labels(rule), labels(asked));
    let matches = match rule.split_last() {
        Some((first, parent)) if first == "*" => {
            asked.len() > parent.len() && asked.starts_with(parent)
        }
        _ => asked == rule,
    };
    let is_allowed = allows_name(&policy, &name);
    assert_eq!(is_allowed, matches && is_host_name(&name));
    if is_allowed {
        assert!(name.parse::<std::net::IpAddr>().is_err(), "an address passes as a name");
    }
    is_allowed
}

/// From the top-level domain down.
fn labels(name: &str) -> Vec<String> {
    name.rsplit('.').skip_while(|label| label.is_empty()).map(str::to_ascii_lowercase).collect()
}

pub fn seeds() -> Vec<Vec<u8>> {
    ["*.Example.test\nsome-host.b.example.TEST.", "one.test.\nOne.test", "*.a\n_x.192.0.2.1.a"]
        .map(Vec::from)
        .into()
}
