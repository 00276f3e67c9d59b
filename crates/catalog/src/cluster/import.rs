//! Copies a node's own rows into a cluster's catalog. It is safe to repeat.

use crate::query::Pace;
use crate::{Catalog, Result};

const KEYS: [&str; 2] = ["keys", "name hash max_sandboxes created_at"];
const VOLUMES: [&str; 2] = ["volumes", "id owner name layers record"];
const RESOURCES: [&str; 2] = ["resources", "owner kind name id layers record"];
const TEMPLATES: [&str; 2] = [
    "templates",
    "id tag owner name source created_at spawn_count last_spawned_at layers record state",
];
/// Each with its columns. Sandboxes and objects need more than a copy.
const TABLES: [[&str; 2]; 12] = [
    ["blobs", "layer owner repository size source"],
    ["traces", "layer trace"],
    ["cache", "owner key used_at layers record state"],
    ["histories", "id owner started_at ended_at summary labels end_reason fault family reward"],
    ["turns", "sandbox number owner at bytes seconds expires_at layers record state"],
    ["events", "sandbox at event"],
    ["notices", "hook id node sandbox body at"],
    ["requests", "owner key digest answer at"],
    KEYS,
    VOLUMES,
    RESOURCES,
    TEMPLATES,
];

impl Catalog {
    /// The rows after number `after`, as a JSON array, and the number of the last.
    async fn page(&self, [table, columns]: [&str; 2], after: i64) -> Result<Option<(i64, String)>> {
        let field = |column| match column {
            "state" => r"'state', '\x' || hex(state)".to_owned(),
            "labels" => "'labels', json((SELECT json_group_array('' || json_array(key, value)) \
                         FROM json_each(summary, '$.metadata')))"
                .to_owned(),
            _ => format!("'{column}', {column}"),
        };
        let fields = columns.split(' ').map(field).collect::<Vec<_>>().join(", ");
        let query = self.query(format!(
            "SELECT max(place), json_group_array(json_object({fields})) FROM \
             (SELECT rowid AS place, * FROM {table} WHERE rowid > $1 ORDER BY rowid LIMIT 500)"
        ));
        let page: Option<(Option<i64>, String)> = query.bind(after).rows().await?.pop();
        Ok(page.and_then(|(last, rows)| Some((last?, rows))))
    }

    /// The names that `own` has for other things than this catalog does.
    pub async fn clashes(&self, own: &Self) -> Result<Vec<String>> {
        let mut clashes = Vec::new();
        for (source @ [table, _], key, content, name) in [
            (KEYS, "name", "hash", "'key ' || name"),
            (VOLUMES, "owner, name", "record", "'volume ' || owner || '/' || name"),
            (RESOURCES, "owner, kind, name", "id", "kind || ' ' || owner || '/' || name"),
            (
                TEMPLATES,
                "owner, name, tag",
                "record",
                "'template ' || owner || '/' || name || ':' || tag",
            ),
        ] {
            let mut after = 0;
            while let Some((last, rows)) = own.page(source, after).await? {
                let query = self.query(format!(
                    "SELECT {name} FROM json_populate_recordset(NULL::{table}, $1::json) AS new \
                     JOIN {table} USING ({key}) WHERE {table}.{content} <> new.{content}"
                ));
                clashes.extend(query.bind(&rows).pace(Pace::Slow).column::<String>().await?);
                after = last;
            }
        }
        Ok(clashes)
    }

    /// Where both have a row, this catalog's stays.
    pub async fn import(&self, own: &Self) -> Result<()> {
        for source @ [table, columns] in TABLES {
            let (columns, mut after) = (columns.replace(' ', ", "), 0);
            while let Some((last, rows)) = own.page(source, after).await? {
                let query = self.query(format!(
                    "INSERT INTO {table} ({columns}) SELECT {columns} \
                     FROM json_populate_recordset(NULL::{table}, $1::json) ON CONFLICT DO NOTHING"
                ));
                query.bind(&rows).pace(Pace::Slow).run().await?;
                after = last;
            }
        }
        Ok(())
    }
}
