-- Format 3, the first that was released.
--
-- `record` is versioned JSON, `state` a VM's device state, compressed with zstd, and `layers` a
-- JSON array of the IDs of the layers that the row needs. Triggers mirror those into `layer_uses`,
-- so that every change is a single statement.

CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    template_id TEXT NOT NULL,
    layers TEXT NOT NULL,
    record TEXT NOT NULL,
    state BLOB NOT NULL
) STRICT;

-- One row for each tag of a template. `source` is the sandbox that a snapshot was taken of.
CREATE TABLE templates (
    id TEXT NOT NULL,
    tag TEXT NOT NULL,
    owner TEXT NOT NULL,
    name TEXT,
    source TEXT,
    created_at INTEGER NOT NULL,
    spawn_count INTEGER NOT NULL DEFAULT 0,
    last_spawned_at INTEGER,
    layers TEXT NOT NULL,
    record TEXT NOT NULL,
    state BLOB NOT NULL,
    PRIMARY KEY (id, tag),
    UNIQUE (owner, name, tag)
) STRICT;
CREATE INDEX templates_by_age ON templates (owner, source IS NULL, created_at, id, tag);
CREATE INDEX snapshots_by_source ON templates (source) WHERE source IS NOT NULL;

CREATE TABLE layer_uses (
    layer TEXT NOT NULL,
    holder TEXT NOT NULL,
    PRIMARY KEY (layer, holder)
) STRICT, WITHOUT ROWID;
CREATE INDEX layer_uses_by_holder ON layer_uses (holder);

CREATE TRIGGER sandbox_added AFTER INSERT ON sandboxes BEGIN
    INSERT INTO layer_uses SELECT DISTINCT value, new.id FROM json_each(new.layers);
    UPDATE templates SET spawn_count = spawn_count + 1, last_spawned_at = unixepoch()
        WHERE id = new.template_id;
END;
CREATE TRIGGER sandbox_changed AFTER UPDATE OF layers ON sandboxes
WHEN old.layers != new.layers BEGIN
    DELETE FROM layer_uses WHERE holder = old.id;
    INSERT INTO layer_uses SELECT DISTINCT value, new.id FROM json_each(new.layers);
END;
CREATE TRIGGER sandbox_removed AFTER DELETE ON sandboxes BEGIN
    DELETE FROM layer_uses WHERE holder = old.id;
END;

CREATE TRIGGER template_added AFTER INSERT ON templates BEGIN
    INSERT INTO layer_uses SELECT DISTINCT value, new.id || ':' || new.tag FROM json_each(new.layers);
END;
CREATE TRIGGER template_changed AFTER UPDATE OF layers ON templates BEGIN
    DELETE FROM layer_uses WHERE holder = old.id || ':' || old.tag;
    INSERT INTO layer_uses SELECT DISTINCT value, new.id || ':' || new.tag FROM json_each(new.layers);
END;
CREATE TRIGGER template_removed AFTER DELETE ON templates BEGIN
    DELETE FROM layer_uses WHERE holder = old.id || ':' || old.tag;
END;

-- `hash` is the SHA-256 of the secret, and `name` the owner of all that the key makes.
CREATE TABLE keys (
    name TEXT PRIMARY KEY,
    hash TEXT NOT NULL UNIQUE,
    max_sandboxes INTEGER,
    created_at INTEGER NOT NULL
) STRICT;

-- Snapshots that can be made again: build steps, and images booted in some size.
CREATE TABLE cache (
    owner TEXT NOT NULL,
    key TEXT NOT NULL,
    used_at INTEGER NOT NULL,
    layers TEXT NOT NULL,
    record TEXT NOT NULL,
    state BLOB NOT NULL,
    PRIMARY KEY (owner, key)
) STRICT;
CREATE INDEX cache_by_use ON cache (used_at);
CREATE TRIGGER cache_added AFTER INSERT ON cache BEGIN
    INSERT INTO layer_uses SELECT DISTINCT value, new.owner || '/' || new.key FROM json_each(new.layers);
END;
CREATE TRIGGER cache_changed AFTER UPDATE OF layers ON cache BEGIN
    DELETE FROM layer_uses WHERE holder = old.owner || '/' || old.key;
    INSERT INTO layer_uses SELECT DISTINCT value, new.owner || '/' || new.key FROM json_each(new.layers);
END;
CREATE TRIGGER cache_removed AFTER DELETE ON cache BEGIN
    DELETE FROM layer_uses WHERE holder = old.owner || '/' || old.key;
END;

CREATE TABLE volumes (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    layers TEXT NOT NULL,
    record TEXT NOT NULL,
    UNIQUE (owner, name)
) STRICT;
CREATE TRIGGER volume_added AFTER INSERT ON volumes BEGIN
    INSERT INTO layer_uses SELECT DISTINCT value, new.id FROM json_each(new.layers);
END;
CREATE TRIGGER volume_changed AFTER UPDATE OF layers ON volumes BEGIN
    DELETE FROM layer_uses WHERE holder = old.id;
    INSERT INTO layer_uses SELECT DISTINCT value, new.id FROM json_each(new.layers);
END;
CREATE TRIGGER volume_removed AFTER DELETE ON volumes BEGIN
    DELETE FROM layer_uses WHERE holder = old.id;
END;

-- What is remembered of sandboxes, also after their end. Times are in microseconds. The JSON in
-- these two has the database's version.
CREATE TABLE histories (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    started_at INTEGER NOT NULL,
    ended_at INTEGER,
    summary TEXT NOT NULL
) STRICT;
CREATE INDEX histories_by_age ON histories (owner, started_at, id);
CREATE INDEX histories_by_end ON histories (ended_at);

CREATE TABLE events (
    sandbox TEXT NOT NULL,
    at INTEGER NOT NULL,
    event TEXT NOT NULL
) STRICT;
CREATE INDEX events_by_sandbox ON events (sandbox);
CREATE TRIGGER history_removed AFTER DELETE ON histories BEGIN
    DELETE FROM events WHERE sandbox = old.id;
END;

CREATE TABLE settings (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
) STRICT;

-- Layers that are in the repository. `digest` and `size` are of the layer's file.
CREATE TABLE objects (
    layer TEXT PRIMARY KEY,
    digest TEXT NOT NULL,
    size INTEGER NOT NULL,
    stored_size INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX objects_by_digest ON objects (digest);

-- Objects that may be in the repository with no layer: one is listed here before its upload
-- starts, and again when its layer goes.
CREATE TABLE garbage (digest TEXT PRIMARY KEY) STRICT, WITHOUT ROWID;
CREATE TRIGGER object_added AFTER INSERT ON objects BEGIN
    DELETE FROM garbage WHERE digest = new.digest;
END;
CREATE TRIGGER object_removed AFTER DELETE ON objects
WHEN NOT EXISTS (SELECT 1 FROM objects WHERE digest = old.digest) BEGIN
    INSERT OR IGNORE INTO garbage VALUES (old.digest);
END;

-- Layers that are read from a registry, and how each owner reached them. `source` is JSON, and
-- may hold a password.
CREATE TABLE blobs (
    layer TEXT NOT NULL,
    owner TEXT NOT NULL,
    repository TEXT NOT NULL,
    size INTEGER NOT NULL,
    source TEXT NOT NULL,
    PRIMARY KEY (layer, owner, repository)
) STRICT;

-- What a start reads, as JSON, under the top layer of the memory that it restores.
CREATE TABLE traces (
    layer TEXT PRIMARY KEY,
    trace TEXT NOT NULL
) STRICT;
