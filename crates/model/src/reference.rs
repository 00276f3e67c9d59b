//! How clients name a template: `[namespace/]name[:tag]`, where an ID can stand for the name.

use crate::error::{Error, Result};

const MAX_LEN: usize = 128;
const MAX_TAGS: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub name: String,
    pub tag: Option<String>,
}

impl Reference {
    pub const DEFAULT_TAG: &str = "default";

    /// `None` if no template of `owner` can be called that. Case does not matter.
    pub fn parse(owner: &str, text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let text = match text.split_once('/') {
            Some((namespace, rest)) => (namespace == owner).then_some(rest)?,
            None => &text,
        };
        let (name, tag) = text.split_once(':').map_or((text, None), |(n, t)| (n, Some(t)));
        let valid = |part: &str, signs: &str| {
            let allowed = |c: char| c.is_ascii_alphanumeric() || signs.contains(c);
            (1..=MAX_LEN).contains(&part.len()) && part.chars().all(allowed)
        };
        (valid(name, "_-") && tag.is_none_or(|tag| valid(tag, "_.-")))
            .then(|| Self { name: name.to_owned(), tag: tag.map(str::to_owned) })
    }

    /// Bare tags, from those that may repeat the template's name.
    pub fn tags(&self, owner: &str, given: &[String]) -> Result<Vec<String>> {
        if given.len() > MAX_TAGS {
            return Err(Error::Invalid(format!("a request may have {MAX_TAGS} tags")));
        }
        let bare = |tag: &String| {
            let whole =
                if tag.contains(':') { tag.clone() } else { format!("{}:{tag}", self.name) };
            let parsed = Self::for_new(owner, &whole)?;
            let other = || Error::Invalid(format!("the tag `{tag}` names another template"));
            parsed.tag.filter(|_| parsed.name == self.name).ok_or_else(other)
        };
        given.iter().map(bare).collect()
    }

    pub fn for_new(owner: &str, text: &str) -> Result<Self> {
        Self::parse(owner, text).ok_or_else(|| {
            Error::Invalid(format!(
                "`{text:.200}` is not a valid name: use up to {MAX_LEN} letters, digits, `_` and `-`, \
                 and optionally a `:tag`"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_every_form_of_a_name() {
        let parts = |text| Reference::parse("me", text).map(|r| (r.name, r.tag));
        assert_eq!(parts("Base"), Some(("base".into(), None)));
        assert_eq!(parts("me/a_b:v1.2"), Some(("a_b".into(), Some("v1.2".into()))));
        for bad in ["", ":x", "name:", "you/name", "a.b", "a:b:c", "me/a/b", &"x".repeat(129)] {
            assert_eq!(parts(bad), None, "{bad}");
        }
    }
}
