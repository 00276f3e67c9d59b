//! The routes that [`coppice_protocol::container::ROUTE`] lists.

use std::rc::Rc;

use coppice_protocol::container::{ArchiveQuery, Follow, LogQuery};
use hyper::Method;

use super::{Container, mounts, stats};
use crate::files::archive;
use crate::identity::Identity;
use crate::server::http::{self, Failure, Request, Response};

impl Container {
    pub async fn serve(
        self: &Rc<Self>,
        identity: &Identity,
        route: &str,
        request: Request,
    ) -> Result<Response, Failure> {
        let (head, body) = request.into_parts();
        let path = || http::query::<ArchiveQuery>(&head.uri);
        let bind = route.strip_prefix("binds/").and_then(|index| index.parse().ok());
        match (&head.method, route, bind) {
            (&Method::POST, "start", _) => self.start()?,
            (&Method::POST, "pause" | "unpause", _) => self.pause(route == "pause").await?,
            (&Method::POST, "signal", _) => self.signal(http::read_json(body).await?)?,
            (&Method::POST, "stop", _) => {
                // The kill must come even if the client does not wait for it.
                let (this, stop) = (self.clone(), http::read_json(body).await?);
                let stopped = tokio::task::spawn_local(async move { this.stop(stop).await });
                stopped.await.map_err(|error| Failure::new(500, error.to_string()))??;
            }
            (&Method::GET, "logs", _) => {
                let (LogQuery { history, follow }, this) = (http::query(&head.uri)?, self.clone());
                let follows = move || match follow {
                    Follow::No => false,
                    Follow::IfRunning => this.running.borrow().is_some(),
                    Follow::UntilExit => true,
                };
                return Ok(http::streamed(200, self.log()?.clone().read(history, follows).await));
            }
            (&Method::GET, "stats", _) => return Ok(http::json(200, &stats::read())),
            (&Method::GET, "stat", _) => {
                return Ok(http::json(200, &archive::stat(path()?).await?));
            }
            (&Method::GET, "archive", _) => return Ok(archive::get(&path()?)),
            (&Method::PUT, "archive", _) => {
                let query = path()?;
                let owner = query.own.then(|| identity.caller("")).transpose()?;
                archive::put(query, owner.map(|it| (it.user.uid, it.user.gid)), body).await?;
            }
            (&Method::PUT, _, Some(index)) => {
                archive::replace(mounts::bind_folder(&self.log()?.folder, index), body).await?;
            }
            (method, ..) => return Err(Failure::new(404, format!("no route {method} {route}"))),
        }
        Ok(http::json(200, &*self.status.borrow()))
    }
}
