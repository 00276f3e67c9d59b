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
