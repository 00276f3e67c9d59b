//! A sandbox's rules: which requests they allow, and which headers they set.

use std::net::Ipv4Addr;

use coppice_model::traffic::RULES;
use coppice_model::{Error, Result};
use coppice_net::{canonical, is_host_name};
use coppice_protocol::egress::{Action, Rule, Rules};
use globset::{GlobBuilder, GlobSet};
use hyper::Method;
use hyper::header::{HeaderName, HeaderValue};
use ipnet::Ipv4Net;

use crate::message::{self, Head, Stop, plain_path};
use crate::secrets::{OPENING, RANDOM};

/// In JSON. The server keeps them in memory for every sandbox.
const MAX_BYTES: usize = 64 << 10;
/// A misspelt one would make a `deny` deny nothing.
const METHODS: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS TRACE QUERY \
    COPY LOCK MKCOL MOVE PROPFIND PROPPATCH REPORT SEARCH UNLOCK";
/// They would change where a request goes, or where it ends.
const RESERVED: &str =
    "host content-length transfer-encoding connection upgrade te trailer keep-alive";
/// Some servers go by these in place of the request's own method and path.
const OVERRIDES: &str =
    "x-http-method-override x-http-method x-method-override x-original-url x-rewrite-url";

/// How well `pattern` fits `host`, if at all. It is canonical: a host, a `*.domain` or a range.
pub(crate) fn fit(pattern: &str, host: &str) -> Option<usize> {
    if pattern == host {
        return Some(usize::MAX);
    }
    match (pattern.strip_prefix('*'), pattern.parse::<Ipv4Net>(), host.parse::<Ipv4Addr>()) {
        (Some(suffix), _, Err(_)) => host.ends_with(suffix).then_some(suffix.len()),
        (_, Ok(range), Ok(address)) => {
            range.contains(&address).then_some(range.prefix_len().into())
        }
        _ => None,
    }
}

/// A header's value, with the placeholders of secrets in it.
pub(crate) struct Template(pub(crate) String);

impl Template {
    /// Each run of text, and the reference to a secret that follows it.
    pub(crate) fn parts(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        let mut rest = Some(&*self.0);
        std::iter::from_fn(move || {
            let text = rest.take()?;
            let found = text.split_once(OPENING).and_then(|(a, b)| Some((a, b.split_once('}')?)));
            let Some((before, (reference, after))) = found else { return Some((text, None)) };
            rest = Some(after);
            Some((before, Some(reference)))
        })
    }

    pub(crate) fn references(&self) -> impl Iterator<Item = &str> {
        self.parts().filter_map(|(_, reference)| reference)
    }

    /// Such a header is filled only for a request that sends this very template in it.
    pub(crate) fn is_random(&self) -> bool {
        self.references().any(|it| it.starts_with(RANDOM))
    }
}

pub(crate) struct Compiled {
    methods: Vec<Method>,
    paths: GlobSet,
    action: Option<Action>,
    pub(crate) headers: Vec<(HeaderName, Template)>,
}

impl Compiled {
    fn new(rule: &Rule) -> std::result::Result<Self, String> {
        let method = |name: &String| {
            let upper = name.trim().to_uppercase();
            let known = upper.parse().ok().filter(|_| METHODS.split(' ').any(|it| it == upper));
            known.ok_or_else(|| format!("`{name:.20}` is not a method of HTTP or WebDAV"))
        };
        let mut paths = GlobSet::builder();
        for path in &rule.paths {
            let plain = plain_path(path.trim()).filter(|_| path.trim().starts_with('/'));
            let plain = plain.ok_or_else(|| {
                format!("the path `{path:.100}` must begin with `/`, and have no query or `..`")
            })?;
            let pieces: Vec<_> = plain.split('*').map(globset::escape).collect();
            let mut pattern = pieces.join("*");
            while pattern.contains("**") {
                pattern = pattern.replace("**", "*");
            }
            // Many servers ignore case, which must not get around a refusal.
            let glob = GlobBuilder::new(&pattern)
                .case_insensitive(rule.action == Some(Action::Deny))
                .build();
            paths.add(glob.map_err(|error| error.to_string())?);
        }
        let header = |(name, value): (&String, &String)| {
            let parsed = name.parse::<HeaderName>().ok();
            let parsed = parsed.filter(|name| !RESERVED.split(' ').any(|it| name == it));
            let parsed = parsed.ok_or_else(|| format!("the header `{name:.64}` cannot be set"))?;
            let template = Template(value.trim().into());
            if HeaderValue::from_str(&template.0).is_err() {
                return Err(format!("the header {name} has a line break or a control character"));
            } else if template.parts().any(|(text, _)| text.contains("${e2b.")) {
                return Err(format!(
                    "the header {name} has a placeholder other than {OPENING}NAME}}"
                ));
            }
            Ok((parsed, template))
        };
        let headers = rule.transform.iter().flat_map(|transform| &transform.headers);
        let compiled = Self {
            methods: rule.methods.iter().map(method).collect::<std::result::Result<_, _>>()?,
            paths: paths.build().map_err(|error| error.to_string())?,
            action: rule.action,
            headers: headers.map(header).collect::<std::result::Result<_, _>>()?,
        };
        match compiled.action.is_none() && compiled.headers.is_empty() {
            true => Err(format!(
                "a rule needs an action or a header to set. The SDKs drop `action` from \
                 network.rules, so give them such rules in the metadata {RULES}"
            )),
            false => Ok(compiled),
        }
    }

    pub(crate) fn matches(&self, head: &Head) -> message::Result<bool> {
        // Some servers ignore a method's case too.
        let is_named = |it: &Method| {
            *it == head.method
                || self.action == Some(Action::Deny)
                    && it.as_str().eq_ignore_ascii_case(head.method.as_str())
        };
        if !self.methods.is_empty() && !self.methods.iter().any(is_named) {
            return Ok(false);
        } else if self.paths.is_empty() {
            return Ok(true);
        }
        let path = plain_path(head.uri.path()).ok_or_else(Stop::unclear_path)?;
        let other = path.strip_suffix('/').map_or_else(|| format!("{path}/"), Into::into);
        Ok(self.paths.is_match(&path)
            || self.action == Some(Action::Deny) && self.paths.is_match(other))
    }
}

#[derive(Default)]
pub(crate) struct RuleSet(Vec<(String, Vec<Compiled>)>);

impl RuleSet {
    /// `field` is what the user knows them as.
    pub(crate) fn new(field: &str, rules: &Rules) -> Result<Self> {
        if serde_json::json!(rules).to_string().len() > MAX_BYTES {
            return Err(Error::Invalid(format!("{field} may have {MAX_BYTES} bytes")));
        }
        let mut set = Self::default();
        for (given, rules) in rules {
            let (host, invalid) = (canonical(given.trim()), |why: &str| {
                Error::Invalid(format!("{field}, for `{given:.100}`: {why}"))
            });
            let is_range = host.parse::<Ipv4Addr>().is_ok() || host.parse::<Ipv4Net>().is_ok();
            if !is_range && !is_host_name(host.strip_prefix("*.").unwrap_or(&host)) {
                return Err(invalid("give a name, a *.domain or an IPv4 range, without a port"));
            } else if set.0.iter().any(|(other, _)| *other == host) {
                return Err(invalid("that host is there twice"));
            }
            let rules = rules.iter().map(Compiled::new).collect::<std::result::Result<Vec<_>, _>>();
            let rules = rules.map_err(|why| invalid(&why))?;
            if host.contains('/') && rules.iter().any(|rule| rule.action.is_some()) {
                return Err(invalid(
                    "a range does not cover the names in it, so it cannot allow or deny: use denyOut",
                ));
            }
            let headers = || rules.iter().flat_map(|rule| &rule.headers);
            let is_repeated = |name| headers().filter(|(other, _)| other == name).count() > 1;
            if headers().any(|(name, template)| template.is_random() && is_repeated(name)) {
                return Err(invalid("a header with a random placeholder may be set only once"));
            }
            set.0.push((host, rules));
        }
        Ok(set)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Compiled> {
        self.0.iter().flat_map(|(_, rules)| rules)
    }

    pub(crate) fn restricts(&self) -> bool {
        self.all().any(|rule| rule.action.is_some())
    }

    /// The rules under the one pattern that fits `host` best.
    pub(crate) fn of(&self, host: &str) -> &[Compiled] {
        let fitting =
            self.0.iter().filter_map(|(pattern, rules)| Some((fit(pattern, host)?, rules)));
        fitting.max_by_key(|&(fit, _)| fit).map_or(&[], |(_, rules)| rules)
    }

    /// The first rule that matches decides. Without one, a host that has an `allow` refuses.
    pub(crate) fn check(&self, head: &Head) -> message::Result<()> {
        let (host, mut has_allow) = (head.host(), false);
        for (number, rule) in (1..).zip(self.of(host)).filter(|(_, rule)| rule.action.is_some()) {
            if let Some(name) = OVERRIDES.split(' ').find(|&name| head.headers.contains_key(name)) {
                return Err(Stop::refused(format!("its header {name} could get around the rules")));
            }
            match (rule.matches(head)?, rule.action == Some(Action::Allow)) {
                (true, true) => return Ok(()),
                (true, false) => {
                    return Err(Stop::refused(format!("rule {number} for {host} denies it")));
                }
                (false, allows) => has_allow |= allows,
            }
        }
        if has_allow { Err(Stop::refused(format!("no rule for {host} allows it"))) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn set(rules: serde_json::Value) -> Result<RuleSet> {
        RuleSet::new("rules", &serde_json::from_value(rules).unwrap())
    }

    #[test]
    fn the_best_fitting_host_has_the_say_and_its_first_rule_that_matches() {
        let rules = set(json!({
            "*.test": [{"action": "deny"}],
            "*.B.test": [{"action": "deny", "paths": ["/fix", "/[x]/*"]}],
            "a.b.test.": [{"action": "allow", "methods": ["get"], "paths": ["/simple/*"]}],
            "203.0.113.9": [{"action": "deny", "methods": ["GET"]}],
        }));
        for (method, url, is_allowed) in [
            ("GET", "https://a.b.test/simple/x/y", true),
            ("PUT", "https://a.b.test/simple/x", false),
            ("GET", "https://a.b.test/Simple/x", false),
            ("GET", "https://a.b.test/simple/../fix", false),
            ("GET", "https://c.d.b.test/fixes", true),
            ("GET", "https://c.b.test//F%49X/", false),
            ("GET", "https://c.b.test/[x]/y", false),
            ("GET", "https://b.test/", false),
            ("GET", "https://test/", true),
            ("get", "http://203.0.113.9/", false),
        ] {
            let (method, uri) = (method.parse().unwrap(), url.parse().unwrap());
            let head = Head { method, uri, headers: Default::default() };
            assert_eq!(rules.as_ref().unwrap().check(&head).is_ok(), is_allowed, "{url}");
        }
    }

    #[test]
    fn a_rule_that_could_not_do_what_it_says_is_refused() {
        let header = |name: &str, value: &str| json!({"a.test": [{"transform": {"headers": {name: value}}}]});
        for rules in [
            json!({"*": []}),
            json!({"a.test": [{}]}),
            json!({"a.test": [{"action": "deny", "methods": ["GTE"]}]}),
            json!({"203.0.113.0/24": [{"action": "deny"}]}),
            json!({"a.test:443": []}),
            json!({"a.test": [], "A.test": []}),
            json!({"a.test": [{"paths": ["/a"]}]}),
            json!({"a.test": [{"action": "deny", "paths": ["a"]}]}),
            json!({"a.test": [{"action": "deny", "paths": ["/a?b"]}]}),
            header("Host", "b.test"),
            header("A", "b\r\nC: d"),
            header("A", "${e2b.identity.tokens.aws}"),
            header("A", "${e2b.secrets.open"),
        ] {
            assert!(matches!(set(rules.clone()), Err(Error::Invalid(_))), "{rules}");
        }
    }
}
