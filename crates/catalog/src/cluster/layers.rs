//! Which nodes cache a layer, and when its copies may go.
//!
//! A node's work under way uses layers that no record names, and the others cannot see that. So a
//! copy goes only when no record has named it, and no node has vouched for it, for a long time.

use coppice_layers::LayerId;

use crate::query::Pace;
use crate::{Catalog, Result};

impl Catalog {
    /// Lists `node` among a layer's readers. Returns those with a lease that came before it.
    pub async fn join_readers(&self, layer: LayerId, node: &str) -> Result<Vec<String>> {
        let query = self.query(
            "WITH joined AS (INSERT INTO readers VALUES ($1, ARRAY[$2]) ON CONFLICT (layer) DO UPDATE \
                 SET nodes = CASE WHEN $2 = ANY (readers.nodes) THEN readers.nodes ELSE readers.nodes || $2 END \
                 RETURNING nodes[:array_position(nodes, $2) - 1] AS earlier) \
             SELECT id FROM joined, unnest(earlier) WITH ORDINALITY AS t(name, place) \
             JOIN nodes ON id = name AND until > now() ORDER BY place",
        );
        query.bind(layer).bind(node).column().await
    }

    pub async fn leave_readers(&self, layer: LayerId, node: &str) -> Result<()> {
        let query = "UPDATE readers SET nodes = array_remove(nodes, $2) WHERE layer = $1";
        self.query(query).bind(layer).bind(node).run().await
    }

    /// Once this returns, a copy that is still listed stays for the whole grace.
    pub async fn vouch(&self, layers: &[LayerId]) -> Result<()> {
        let query = "DELETE FROM unused WHERE layer IN (SELECT value FROM json_each($1))";
        self.query(query).json(layers)?.run().await
    }

    /// Forgets the copies that have been unused for `grace` seconds, and notes those that are newly
    /// so. It must run several times in each grace.
    pub async fn sweep(&self, grace: u32) -> Result<()> {
        let unmark = "DELETE FROM unused WHERE holder_of(layer) IS NOT NULL";
        let mark = "INSERT INTO unused SELECT layer, now() FROM (SELECT layer FROM objects \
             UNION SELECT layer FROM blobs EXCEPT SELECT layer FROM layer_uses) AS strays \
             ON CONFLICT DO NOTHING";
        for statement in [unmark, mark] {
            self.query(statement).pace(Pace::Slow).run().await?;
        }
        // A node that is cut off cannot vouch for what its VMs read.
        let forget = "WITH gone AS (DELETE FROM unused WHERE since < now() - $1 * interval '1s' \
                 AND holder_of(layer) IS NULL AND NOT EXISTS (SELECT FROM nodes JOIN sandboxes \
                     ON node = nodes.id WHERE until < now() AND labels @> '[\"running\"]') RETURNING layer), \
             traces AS (DELETE FROM traces WHERE layer IN (TABLE gone)), \
             readers AS (DELETE FROM readers WHERE layer IN (TABLE gone)), \
             blobs AS (DELETE FROM blobs WHERE layer IN (TABLE gone)) \
             DELETE FROM objects WHERE layer IN (TABLE gone)";
        self.query(forget).bind(grace).pace(Pace::Slow).run().await
    }
}
