//! More names for one build of a template.

use std::sync::Arc;

use coppice_catalog::TemplateKey;
use coppice_model::{Error, Reference, Result};

use super::{Template, Templates};

impl Templates {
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
        let assign = |this: Arc<Self>| async move {
            let _naming = this.naming(&owner).await?;
            let (template, snapshot) = this.get(&owner, &target).await?;
            if template.record.image.is_none() && template.source.is_none() {
                return Err(Error::Invalid(format!(
                    "`{target}` has been replaced: build it again"
                )));
            }
            if template.key.owner != owner {
                return Err(Error::Invalid(format!("`{target}` is the operator's")));
            }
            // The layers of the builds that lose their tags are looked at when these pins go.
            let earlier = this.load(&owner, &template.key.id, None).await?;
            for tag in &tags {
                this.keep_replaced(&earlier, tag, &template.record.id).await?;
                let key = TemplateKey { tag: tag.clone(), ..template.key.clone() };
                let row = Template { key, ..template.clone() };
                let layers = snapshot.manifest.kept_layers();
                this.store.catalog.put_template(&row, &layers, &snapshot.state).await?;
            }
            this.store.catalog.sync().await?;
            Ok((template.record.id, tags))
        };
        self.tasks.detached(self, assign).await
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
            match self.remove(owner, &format!("{}:{tag}", reference.name)).await {
                Ok(()) | Err(Error::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
