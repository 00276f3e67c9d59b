//! A catalog of a million templates, against one of a thousand.

use std::path::Path;

use anyhow::Result;
use coppice_model::OPERATOR;
use coppice_protocol::templates::BASE;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, Connection};

use super::nodes::Child;
use crate::{Run, timed};

const FEW: u32 = 1000;
const REQUESTS: u32 = 200;

/// Adds copies of a real record. Each has a shared layer and two of its own, and no device state.
async fn populate(folder: &Path, record: &str, count: u32) -> Result<()> {
    let mut db = SqliteConnectOptions::new().filename(folder.join("catalog.db"));
    db = db.pragma("cache_size", "-1000000").disable_statement_logging();
    let mut db = db.connect().await?;
    let rows = "WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers LIMIT $1) \
         INSERT INTO templates (id, tag, owner, name, created_at, layers, record, state) \
         SELECT lower(hex(randomblob(10))), 'default', $3, 't' || n, n, json_array( \
         printf('%032d', 0), lower(hex(randomblob(16))), lower(hex(randomblob(16)))), $2, x'' \
         FROM numbers";
    let query = sqlx::query(rows).bind(count).bind(record).bind(OPERATOR);
    query.execute(&mut db).await?;
    Ok(db.close().await?)
}

impl Run<'_> {
    pub(crate) async fn large_catalog(&mut self) -> Result<()> {
        let record = serde_json::to_string(
            &self.node.library.templates.get(OPERATOR, BASE).await?.0.record,
        )?;
        let mut results = Vec::new();
        for count in [FEW, self.options.templates] {
            let first = Child::empty(self, &[]).await?;
            let folder = first.folder.clone();
            first.stop().await?;
            populate(folder.path(), &record, count).await?;
            let [mut look_ups, mut pages, mut starts] = [const { Vec::new() }; 3];
            for round in 0..self.options.rounds.min(5) {
                crate::host::settle().await?;
                let (time, node) = timed(Child::start(self, folder.clone(), &[])).await?;
                starts.push(time);
                for request in round * REQUESTS..(round + 1) * REQUESTS {
                    let name = format!("t{}", u64::from(request) * 104_729 % u64::from(count));
                    look_ups.push(timed(node.api.client.template(&name)).await?.0);
                    pages.push(timed(node.api.get("/v2/templates?limit=100")).await?.0);
                }
                node.stop().await?;
            }
            results.push([look_ups, pages, starts]);
        }
        let names = ["look-up in a large catalog", "a page of its listing", "its server's start"];
        for (index, name) in names.into_iter().enumerate() {
            let measure = self.report.add(name, "ms", &results[1][index]);
            measure.against("1,000 templates", &results[0][index]).within(2.0);
        }
        Ok(())
    }
}
