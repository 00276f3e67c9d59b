//! A profile of `~/.aws/credentials` and `~/.aws/config`, which `object_store` does not read.

use std::collections::HashMap;
use std::io;

use configparser::ini::Ini;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};

/// Fills in what the variables left open, from the profile that `AWS_PROFILE` names or the default.
pub(crate) fn apply(
    mut s3: AmazonS3Builder,
    variable: impl Fn(&str) -> Option<String>,
) -> io::Result<AmazonS3Builder> {
    let variable = |name| variable(name).filter(|value| !value.is_empty());
    let named = variable("AWS_PROFILE");
    let name = named.as_deref().unwrap_or("default");
    // A system service has no `HOME`, and then the account's entry says where that is.
    let home = variable("HOME").or_else(|| std::env::home_dir()?.to_str().map(Into::into));
    let mut profile = HashMap::new();
    for (setting, file, sections) in [
        ("AWS_CONFIG_FILE", "config", vec![name.to_owned(), format!("profile {name}")]),
        ("AWS_SHARED_CREDENTIALS_FILE", "credentials", vec![name.to_owned()]),
    ] {
        let usual = || home.as_ref().map(|home| format!("{home}/.aws/{file}"));
        let Some(path) = variable(setting).or_else(usual) else { continue };
        let unreadable = |why: String| io::Error::other(format!("cannot read {path}: {why}"));
        let text = match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            text => text.map_err(|error| unreadable(error.to_string()))?,
        };
        let text = text.trim_start_matches('\u{feff}').to_owned();
        let mut parsed = Ini::new_cs().read(text).map_err(unreadable)?;
        let entries = sections.iter().filter_map(|section| parsed.remove(section)).flatten();
        profile.extend(entries.filter_map(|(key, value)| Some((key.to_lowercase(), value?))));
    }

    let has = |s3: &AmazonS3Builder, key| s3.get_config_value(&key).is_some();
    let mut wanted = vec![(Key::Region, "region"), (Key::Endpoint, "endpoint_url")];
    if !has(&s3, Key::AccessKeyId) && !has(&s3, Key::WebIdentityTokenFile) {
        if profile.contains_key("aws_access_key_id") && !profile.contains_key("role_arn") {
            wanted.push((Key::AccessKeyId, "aws_access_key_id"));
            wanted.push((Key::SecretAccessKey, "aws_secret_access_key"));
            wanted.push((Key::Token, "aws_session_token"));
        } else if named.is_some() {
            // Going on to the instance's role would act as someone who was not asked for.
            return Err(io::Error::other(format!(
                "AWS_PROFILE names `{name}`, which is missing from ~/.aws, or has a role, single \
                 sign-on or a program in place of keys. Give it keys, or unset the variable to \
                 use the role of the pod or the instance"
            )));
        }
    }
    for (key, entry) in wanted {
        if let Some(value) = profile.get(entry).filter(|it| !it.is_empty() && !has(&s3, key)) {
            s3 = s3.with_config(key, value);
        }
    }
    Ok(s3)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The key's ID, the secret and the region that result.
    fn settings(s3: AmazonS3Builder, profile: &str) -> io::Result<String> {
        let home = tempfile::tempdir().unwrap();
        let config = "[default]\nregion = r0\n[profile work]\nregion=r1\ns3 =\n  x = y\n\
                      [profile sso]\nsso_session = s\n";
        let credentials = "\u{feff}[work]\r\naws_access_key_id = k1\r\n\
                           aws_secret_access_key = a/b+c=\r\n# A comment\r\n\
                           [default]\r\naws_access_key_id=k0\r\naws_secret_access_key=s0\r\n";
        std::fs::create_dir(home.path().join(".aws")).unwrap();
        std::fs::write(home.path().join(".aws/config"), config).unwrap();
        std::fs::write(home.path().join(".aws/credentials"), credentials).unwrap();
        let s3 = apply(s3, |name| match name {
            "HOME" => home.path().to_str().map(Into::into),
            "AWS_PROFILE" => Some(profile.into()),
            _ => None,
        })?;
        let keys = [Key::AccessKeyId, Key::SecretAccessKey, Key::Region];
        Ok(keys.map(|key| s3.get_config_value(&key).unwrap_or_default()).join(" "))
    }

    #[test]
    fn a_profile_fills_in_what_the_variables_leave_open() {
        assert_eq!(settings(AmazonS3Builder::new(), "").unwrap(), "k0 s0 r0");
        assert_eq!(settings(AmazonS3Builder::new(), "work").unwrap(), "k1 a/b+c= r1");
        let given = AmazonS3Builder::new().with_access_key_id("k").with_secret_access_key("s");
        assert_eq!(settings(given, "work").unwrap(), "k s r1");
    }

    #[test]
    fn a_named_profile_without_keys_is_refused() {
        for name in ["sso", "absent"] {
            let error = settings(AmazonS3Builder::new(), name).unwrap_err().to_string();
            assert!(error.starts_with(&format!("AWS_PROFILE names `{name}`")), "{error}");
        }
    }
}
