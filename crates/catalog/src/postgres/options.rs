//! Reads a `postgres://` URL and the `PG*` variables.
//!
//! The driver skips what it does not know, and takes a mistyped variable for its default. Either
//! could leave a connection less protected than was asked for, so those are refused here.

use std::collections::BTreeMap;

use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use url::Url;

use crate::{Error, Result};

/// The parameters that the driver reads.
const DRIVER: &str = "host hostaddr port dbname user password options application_name sslmode \
    ssl-mode sslrootcert ssl-root-cert ssl-ca sslcert ssl-cert sslkey ssl-key \
    statement-cache-capacity";
/// Parameters of `psql` that only bound a wait. Every statement has a time limit of its own.
const TIME_LIMITS: &str = "connect_timeout tcp_user_timeout keepalives keepalives_idle \
    keepalives_interval keepalives_count";
/// Other parameters of `psql`, each with its variable and the values that hold here anyway.
const FIXED: [(&str, &str, &[&str]); 9] = [
    ("channel_binding", "PGCHANNELBINDING", &["disable", "prefer"]),
    ("gssencmode", "PGGSSENCMODE", &["disable", "prefer"]),
    ("target_session_attrs", "PGTARGETSESSIONATTRS", &["any", "read-write", "primary"]),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", &["TLSv1", "TLSv1.1", "TLSv1.2"]),
    ("require_auth", "PGREQUIREAUTH", &[]),
    ("requiressl", "PGREQUIRESSL", &["0"]),
    ("service", "PGSERVICE", &[]),
    ("sslcrl", "PGSSLCRL", &[]),
    ("sslcrldir", "PGSSLCRLDIR", &[]),
];

/// No message has the URL in it, since that may hold a password.
pub(super) fn parse(
    text: &str,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<PgConnectOptions> {
    let refuse = |why: String| Err(Error::Unusable(why));
    let several = "it has a list of hosts: give one name that always leads to the primary";
    let authority = text.split(['/', '?']).nth(2).unwrap_or_default();
    if authority.rsplit('@').take(1).any(|hosts| hosts.contains(',')) {
        return refuse(several.into());
    }
    let mut url = Url::parse(text).map_err(|error| Error::Unusable(format!("its URL: {error}")))?;
    let mut pairs: Vec<_> = url.query_pairs().into_owned().collect();
    let given: BTreeMap<_, _> = pairs.iter().cloned().collect();
    let setting = |names: &[&str], name_of_variable| {
        let in_url = names.iter().find_map(|&name| given.get(name).cloned());
        in_url.or_else(|| variable(name_of_variable)).filter(|value| !value.is_empty())
    };

    let is_in = |list: &str, name: &str| list.split(' ').any(|it| it == name);
    let is_for_driver = |name: &str| is_in(DRIVER, name) || name.starts_with("options[");
    for name in given.keys().filter(|name| !is_for_driver(name) && !is_in(TIME_LIMITS, name)) {
        if FIXED.iter().all(|(known, ..)| known != name) {
            return refuse(format!("the parameter `{name:.64}` of its URL is not supported"));
        }
    }
    for (name, variable, values) in FIXED {
        if let Some(value) = setting(&[name], variable).filter(|it| !values.contains(&&**it)) {
            return refuse(format!("{name}={value:.64} (or {variable}) is not supported"));
        }
    }
    let mode = setting(&["sslmode", "ssl-mode"], "PGSSLMODE");
    if let Some(mode) = mode.as_ref().filter(|mode| mode.parse::<PgSslMode>().is_err()) {
        return refuse(format!(
            "sslmode (or PGSSLMODE) is `{mode:.64}`, and not disable, allow, prefer, require, \
             verify-ca or verify-full"
        ));
    }
    if let Some(port) = setting(&["port"], "PGPORT").filter(|port| port.parse::<u16>().is_err()) {
        return refuse(format!("port (or PGPORT) is `{port:.64}`, and not one port"));
    }

    pairs.retain(|(name, _)| is_for_driver(name));
    url.query_pairs_mut().clear().extend_pairs(pairs);
    // PgBouncer refuses `extra_float_digits`, and the catalog has no floats.
    let mut options = PgConnectOptions::from_url(&url)?.extra_float_digits(None);
    if options.get_host().contains(',') {
        return refuse(several.into());
    }
    let root = setting(&["sslrootcert", "ssl-root-cert", "ssl-ca"], "PGSSLROOTCERT");
    let is_system = root.as_deref() == Some("system");
    // `psql` checks only the issuer in these cases. The driver trusts the system's authorities
    // beside `sslrootcert`, and those issue to anyone, so the host's name must be checked too.
    let verifies = match options.get_ssl_mode() {
        PgSslMode::Require => root.is_some(),
        mode => matches!(mode, PgSslMode::VerifyCa),
    };
    if verifies || is_system {
        options = options.ssl_mode(PgSslMode::VerifyFull);
    }
    if is_system {
        options = options.ssl_root_cert_from_pem(Vec::new());
    }
    Ok(options.application_name("coppice").disable_statement_logging())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(rest: &str, variable: &str) -> Result<PgConnectOptions> {
        let value = |name: &str| Some(variable.strip_prefix(name)?.strip_prefix('=')?.to_owned());
        parse(&format!("postgres://me:s,ecret@{rest}"), value)
    }

    #[test]
    fn a_root_certificate_is_never_ignored() {
        for (rest, variable, mode) in [
            ("db/x?sslmode=require", "", "Require"),
            ("db/x?sslmode=require&sslrootcert=/ca", "", "VerifyFull"),
            ("db/x?sslmode=require", "PGSSLROOTCERT=/ca", "VerifyFull"),
            ("db/x?sslmode=verify-ca", "", "VerifyFull"),
            ("db/x?sslrootcert=system", "", "VerifyFull"),
            ("db/x?sslmode=disable&connect_timeout=3&channel_binding=prefer", "", "Disable"),
        ] {
            assert_eq!(
                format!("{:?}", read(rest, variable).unwrap().get_ssl_mode()),
                mode,
                "{rest}"
            );
        }
    }

    #[test]
    fn what_would_be_ignored_is_refused_by_name() {
        for (rest, variable, named) in [
            ("db/x", "PGSSLMODE=verify_full", "PGSSLMODE"),
            ("db/x", "PGPORT=54a", "PGPORT"),
            ("db/x", "PGCHANNELBINDING=require", "PGCHANNELBINDING"),
            ("db/x?channel_binding=require", "", "channel_binding"),
            ("db/x?target_session_attrs=standby", "", "target_session_attrs"),
            ("db/x?sslmod=require", "", "sslmod"),
            ("a:5432,b:5432/x", "", "list of hosts"),
            ("db/x?host=a,b", "", "list of hosts"),
        ] {
            let message = read(rest, variable).unwrap_err().to_string();
            assert!(message.contains(named) && !message.contains("ecret"), "{message}");
        }
    }
}
