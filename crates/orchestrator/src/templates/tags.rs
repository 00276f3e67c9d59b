//! More names for one build of a template.

use std::sync::Arc;

use coppice_catalog::TemplateKey;

use super::{Reference, Template};
use crate::error::{Error, Result};
use crate::node::Node;

const MAX_TAGS: usize = 100;

impl Reference {
    /// Bare tags, from those that may repeat the template's name.
    pub(crate) fn tags(&self, owner: &str, given: &[String]) -> Result<Vec<String>> {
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
}

impl Node {
    /// One entry for each tag.
    pub async fn tags(&self, owner: &str, reference: &str) -> Result<Vec<Template>> {
        let (rows, _) = self.visible(owner, reference).await?;
        Ok(rows.into_iter().map(|(template, _)| template).collect())
    }

    /// Returns the build's ID and the bare tags.
    pub async fn assign_tags(
        self: &Arc<Self>,
        owner: &str,
        target: &str,
        tags: &[String],
    ) -> Result<(String, Vec<String>)> {
        let tags = Reference::for_new(owner, target)?.tags(owner, tags)?;
        let (owner, target) = (owner.to_owned(), target.to_owned());
        self.detached(|node| async move {
            let _naming = node.naming(&owner).await?;
            let (template, snapshot) = node.template(&owner, &target).await?;
            if template.record.image.is_none() && template.source.is_none() {
                return Err(Error::Invalid(format!(
                    "`{target}` has been replaced: build it again"
                )));
            }
            if template.key.owner != owner {
                return Err(Error::Invalid(format!("`{target}` is the operator's")));
            }
            // The layers of the builds that lose their tags are looked at when these pins go.
            let earlier = node.load(&owner, &template.key.id, None).await?;
            for tag in &tags {
                node.keep_replaced(&earlier, tag, &template.record.id).await?;
                let key = TemplateKey { tag: tag.clone(), ..template.key.clone() };
                let row = Template { key, ..template.clone() };
                node.store
                    .catalog
                    .put_template(&row, &snapshot.manifest.layers(), &snapshot.state)
                    .await?;
            }
            node.store.catalog.sync().await?;
            Ok((template.record.id, tags))
        })
        .await
    }

    pub async fn remove_tags(
        self: &Arc<Self>,
        owner: &str,
        name: &str,
        tags: &[String],
    ) -> Result<()> {
        let reference = Reference::for_new(owner, name)?;
        self.tags(owner, &reference.name).await?;
        for tag in reference.tags(owner, tags)? {
            match self.remove_template(owner, &format!("{}:{tag}", reference.name)).await {
                Ok(()) | Err(Error::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
