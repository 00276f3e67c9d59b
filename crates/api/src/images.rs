//! The routes that convert and publish images.

use axum::Json;
use coppice_library::Pushed as What;
use coppice_protocol::storage::{Convert, Converted, Push, Pushed};

use crate::auth::Caller;
use crate::error::{ApiError, Result};
use crate::extract::Body;
use crate::pull::credentials;

pub(crate) async fn convert(
    Caller { node, owner, .. }: Caller,
    Body(Convert { image, credentials: login, refresh }): Body<Convert>,
) -> Result<Json<Converted>> {
    let login = credentials(login);
    let (layers, was_known) =
        node.library.images.convert_ahead(owner, image.clone(), login, refresh).await?;
    Ok(Json(Converted { image, layers, was_known }))
}

pub(crate) async fn push(
    Caller { node, owner, .. }: Caller,
    Body(push): Body<Push>,
) -> Result<Json<Pushed>> {
    let what = match (push.template, push.image, push.image_credentials) {
        (Some(template), None, None) => What::Template(template),
        (None, Some(image), login) => What::Image(image, credentials(login)),
        _ => return Err(ApiError::invalid("give either template, or image and its credentials")),
    };
    let image =
        node.library.push(&owner, what, &push.target, credentials(push.credentials)).await?;
    Ok(Json(Pushed { image }))
}
