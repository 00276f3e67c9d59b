//! Keeps what a guest sends to prove who it is out of records and recordings.

use hyper::HeaderMap;
use hyper::header::HeaderName;

const HEADERS: &str = "authorization proxy-authorization cookie x-api-key api-key x-goog-api-key \
                       private-token x-auth-token x-access-token x-amz-security-token";
/// In lower case, and with only their letters.
const PARAMETERS: &str = "token accesstoken authtoken idtoken refreshtoken privatetoken apitoken \
                          apikey accesskey auth authorization jwt password passwd secret clientsecret \
                          sig signature hmac awsaccesskeyid googleaccessid keypairid";
/// The rest of a signed URL, which is different each time too.
const SIGNED: &str = "expires policy se st sp sv sr spr skoid sktid skt ske sks skv";
/// A shorter one could well be in an answer by chance.
const SHORTEST_ECHO: usize = 16;
pub(crate) const REDACTED: &str = "REDACTED";

fn has(list: &str, word: &str) -> bool {
    list.split(' ').any(|it| it == word)
}

pub(crate) fn is_header(name: &HeaderName) -> bool {
    has(HEADERS, name.as_str())
}

fn letters(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphabetic).map(|it| it.to_ascii_lowercase()).collect()
}

pub(crate) fn is_parameter(name: &str) -> bool {
    let name = letters(name);
    has(PARAMETERS, &name) || name.starts_with("xamz") || name.starts_with("xgoog")
}

/// The parameters that say what is asked for, and not by whom or until when, by name.
pub(crate) fn meaningful(query: &[u8]) -> Vec<(String, String)> {
    let mut pairs: Vec<_> = form_urlencoded::parse(query).into_owned().collect();
    let is_signed = pairs.iter().any(|(name, _)| has("sig signature", &letters(name)));
    pairs.retain(|(name, _)| !(is_parameter(name) || is_signed && has(SIGNED, &letters(name))));
    pairs.sort_by(|(a, _), (b, _)| a.cmp(b));
    pairs
}

/// A URL, which may be relative, without a password and without the values of credentials.
pub fn redact(url: &str) -> String {
    replace(url, |_| REDACTED.into())
}

/// The same, but two values stay apart by a digest that is too short to show either. So a client
/// that follows a stored redirect is told from one that follows another.
pub(crate) fn pseudonymise(url: &str) -> String {
    replace(url, |value| match value.starts_with(REDACTED) {
        true => value.into(),
        false => format!("{REDACTED}-{:.6}", coppice_model::ids::digest(value)),
    })
}

fn replace(url: &str, stand_in: impl Fn(&str) -> String) -> String {
    let (place, query) = url.split_once('?').map_or((url, None), |(a, b)| (a, Some(b)));
    let without_user = place.split_once("//").and_then(|(scheme, rest)| {
        let at = rest[..rest.find('/').unwrap_or(rest.len())].rfind('@')?;
        (!scheme.contains('/')).then(|| format!("{scheme}//{}", &rest[at + 1..]))
    });
    let place = without_user.as_deref().unwrap_or(place);
    let Some(query) = query else { return place.to_owned() };
    let pairs = query.split('&').map(|pair| match pair.split_once('=') {
        Some((name, value)) if is_parameter(name) => format!("{name}={}", stand_in(value)),
        _ => pair.to_owned(),
    });
    format!("{place}?{}", pairs.collect::<Vec<_>>().join("&"))
}

/// The tokens of a request, which its server might repeat.
pub(crate) fn tokens(headers: &HeaderMap) -> Vec<String> {
    let values = headers.iter().filter(|(name, _)| is_header(name) && *name != "cookie");
    let tokens = values.filter_map(|(_, value)| value.to_str().ok()?.rsplit(' ').next());
    tokens.filter(|token| token.len() >= SHORTEST_ECHO).take(8).map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_keeps_all_but_its_credentials() {
        for (url, expected) in [
            (
                "https://me:pw@a.test/x@1?api_key=k&page=2",
                "https://a.test/x@1?api_key=REDACTED&page=2",
            ),
            ("/a//b@c?X-Amz-Signature=1&flag", "/a//b@c?X-Amz-Signature=REDACTED&flag"),
        ] {
            assert_eq!(redact(url), expected);
        }
    }

    #[test]
    fn a_signed_url_means_the_same_under_a_new_signature() {
        assert_eq!(meaningful(b"b=1&Expires=1&Signature=x&a=2"), meaningful(b"a=2&b=1"));
        assert_ne!(meaningful(b"policy=1"), meaningful(b"policy=2"));
    }
}
