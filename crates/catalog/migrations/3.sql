-- From this version on, a `state` column may be compressed with zstd.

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

CREATE INDEX snapshots_by_source ON templates (source) WHERE source IS NOT NULL;
