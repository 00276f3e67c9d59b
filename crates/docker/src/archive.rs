//! Files in and out of a container, as tars.

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderValue, Method};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use coppice_protocol::container::{ArchiveQuery, PathStat};
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::sync::mpsc;

use crate::error::{Error, Result};
use crate::wire::{Params, Shared, streamed};

const TAR: &str = "application/x-tar";

fn query_of(params: &Params) -> Result<ArchiveQuery> {
    let path = params
        .get("path")
        .ok_or_else(|| Error::invalid("bad parameter: path cannot be empty"))?
        .into();
    Ok(ArchiveQuery {
        path,
        own: params.flag("copyUIDGID"),
        keep_kinds: params.flag("noOverwriteDirNonDir"),
    })
}

fn explain(error: coppice_client::Error, query: &ArchiveQuery, container: &str) -> Error {
    match Error::from(error) {
        error if error.is_not_found() => Error::new(
            404,
            format!("Could not find the file {} in container {container}", query.path),
        ),
        error => error,
    }
}

/// Go's `FileMode`, whose bits above the permissions are its own.
fn go_mode(mode: u32) -> u32 {
    let kind = match mode >> 12 {
        0o04 => 1 << 31,
        0o12 => 1 << 27,
        0o06 => 1 << 26,
        0o02 => 1 << 26 | 1 << 21,
        0o01 => 1 << 25,
        0o14 => 1 << 24,
        _ => 0,
    };
    kind | (mode & 0o6000) << 12 | (mode & 0o1000) << 11 | mode & 0o777
}

pub(crate) async fn get(
    State(engine): Shared,
    Path(name): Path<String>,
    method: Method,
    params: Params,
) -> Result<Response> {
    let query = query_of(&params)?;
    let envd = engine.visit(&engine.find(&name).await?).await?;
    let found = envd.stat_path(&query).await.map_err(|error| explain(error, &query, &name))?;
    let mut tar = if method == Method::GET { Some(envd.get_archive(&query).await?) } else { None };
    let mut response = streamed(TAR, |sink| async move {
        while let Some(tar) = &mut tar
            && let Some(chunk) = tar.chunk().await?
        {
            sink.bytes(chunk).await;
        }
        Ok(())
    });
    let PathStat { name, size, mode, modified, target } = found;
    let stat = json!({"name": name, "size": size, "mode": go_mode(mode), "mtime": modified, "linkTarget": target});
    if let Ok(stat) = HeaderValue::try_from(BASE64_STANDARD.encode(stat.to_string())) {
        response.headers_mut().insert("x-docker-container-path-stat", stat);
    }
    Ok(response)
}

pub(crate) async fn put(
    State(engine): Shared,
    Path(name): Path<String>,
    params: Params,
    body: Body,
) -> Result<()> {
    let (sender, mut chunks) = mpsc::channel(4);
    // It is read to its end even after a failure, or the client would never see the reason.
    let receive = async move {
        let mut body = body.into_data_stream();
        while let Some(chunk) = body.next().await {
            let is_broken = chunk.is_err();
            let _ = sender.send(chunk).await;
            if is_broken {
                break;
            }
        }
    };
    let send = async {
        let tar = coppice_client::Body::wrap_stream(stream::poll_fn(move |context| {
            chunks.poll_recv(context)
        }));
        let (query, envd) = (query_of(&params)?, engine.enter(&engine.find(&name).await?).await?);
        envd.put_archive(&query, tar).await.map_err(|error| explain(error, &query, &name))
    };
    tokio::join!(receive, send).1
}

#[cfg(test)]
mod tests {
    #[test]
    fn modes_are_gos() {
        let modes = [0o100_644, 0o041_777, 0o104_755, 0o120_777].map(super::go_mode);
        assert_eq!(modes, [0o644, 1 << 31 | 1 << 20 | 0o777, 1 << 23 | 0o755, 1 << 27 | 0o777]);
    }
}
