-- The tables of the SQLite catalog at its version 3, and those of a cluster.
--
-- Which layers are in use is read from indexes on the `layers` columns: a table of uses would cost
-- every create a row for each layer.

CREATE DOMAIN word AS TEXT COLLATE "C";

-- SQLite's, so that both take the same statements.
CREATE FUNCTION unixepoch() RETURNS BIGINT LANGUAGE sql STABLE
    AS 'SELECT floor(extract(epoch FROM now()))::bigint';
CREATE FUNCTION json_each(list TEXT) RETURNS TABLE (key BIGINT, value TEXT) LANGUAGE sql IMMUTABLE
    AS 'SELECT place - 1, item FROM json_array_elements_text(list::json) WITH ORDINALITY AS t(item, place)';

-- `node` holds the sandbox. `tenure` rises whenever that changes, and every write names it. `seq`
-- orders the writes of one tenure. `due` is when one that nobody holds needs a node, and `labels` is
-- what it can be found by.
CREATE TABLE sandboxes (
    id word PRIMARY KEY,
    owner word NOT NULL,
    template_id word NOT NULL,
    layers TEXT NOT NULL,
    record TEXT NOT NULL,
    state BYTEA NOT NULL,
    started_at BIGINT NOT NULL,
    labels JSONB NOT NULL,
    node word,
    tenure BIGINT NOT NULL,
    due BIGINT,
    seq BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX ON sandboxes (owner, started_at, id);
CREATE INDEX ON sandboxes (node, due);
CREATE INDEX ON sandboxes USING gin (labels jsonb_path_ops) WITH (gin_pending_list_limit = 512);
CREATE INDEX ON sandboxes USING gin ((layers::jsonb) jsonb_path_ops) WITH (gin_pending_list_limit = 512);

CREATE TABLE templates (
    id word NOT NULL,
    tag word NOT NULL,
    owner word NOT NULL,
    name word,
    source word,
    created_at BIGINT NOT NULL,
    spawn_count BIGINT NOT NULL DEFAULT 0,
    last_spawned_at BIGINT,
    layers TEXT NOT NULL,
    record TEXT NOT NULL,
    state BYTEA NOT NULL,
    PRIMARY KEY (id, tag),
    UNIQUE (owner, name, tag)
);
CREATE INDEX ON templates (owner, (source IS NULL), created_at, id, tag);
CREATE INDEX ON templates (source) WHERE source IS NOT NULL;
CREATE INDEX ON templates USING gin ((layers::jsonb) jsonb_path_ops) WITH (fastupdate = off);

CREATE TABLE cache (
    owner word NOT NULL,
    key word NOT NULL,
    used_at BIGINT NOT NULL,
    layers TEXT NOT NULL,
    record TEXT NOT NULL,
    state BYTEA NOT NULL,
    PRIMARY KEY (owner, key)
);
CREATE INDEX ON cache (used_at);
CREATE INDEX ON cache USING gin ((layers::jsonb) jsonb_path_ops) WITH (fastupdate = off);

CREATE TABLE volumes (
    id word PRIMARY KEY,
    owner word NOT NULL,
    name word NOT NULL,
    layers TEXT NOT NULL,
    record TEXT NOT NULL,
    UNIQUE (owner, name)
);
CREATE INDEX ON volumes USING gin ((layers::jsonb) jsonb_path_ops) WITH (fastupdate = off);

CREATE VIEW layer_uses AS SELECT value AS layer FROM (
    SELECT layers FROM sandboxes UNION ALL SELECT layers FROM templates
    UNION ALL SELECT layers FROM cache UNION ALL SELECT layers FROM volumes
) AS records, json_each(layers);

-- The planner would expect an early match, and read whole tables.
CREATE FUNCTION holder_of(layer TEXT) RETURNS TEXT LANGUAGE sql STABLE SET enable_seqscan = off AS $$
    SELECT CASE
        WHEN EXISTS (SELECT FROM templates WHERE layers::jsonb @> jsonb_build_array(layer)) THEN 'template'
        WHEN EXISTS (SELECT FROM cache WHERE layers::jsonb @> jsonb_build_array(layer)) THEN 'cache'
        WHEN EXISTS (SELECT FROM volumes WHERE layers::jsonb @> jsonb_build_array(layer)) THEN 'volume'
        WHEN EXISTS (SELECT FROM sandboxes WHERE layers::jsonb @> jsonb_build_array(layer)) THEN 'sandbox'
    END
$$;

CREATE TABLE keys (
    name word PRIMARY KEY,
    hash word NOT NULL UNIQUE,
    max_sandboxes BIGINT,
    created_at BIGINT NOT NULL
);

CREATE TABLE histories (
    id word PRIMARY KEY,
    owner word NOT NULL,
    started_at BIGINT NOT NULL,
    ended_at BIGINT,
    summary TEXT NOT NULL,
    labels JSONB NOT NULL
);
CREATE INDEX ON histories (owner, started_at, id);
CREATE INDEX ON histories (ended_at);

-- The index lets a batch be written again when its outcome is unknown.
CREATE TABLE events (
    rowid BIGINT GENERATED ALWAYS AS IDENTITY,
    sandbox word NOT NULL,
    at BIGINT NOT NULL,
    event TEXT NOT NULL
);
CREATE UNIQUE INDEX ON events (sandbox, at, md5(event));
CREATE FUNCTION history_removed() RETURNS TRIGGER LANGUAGE plpgsql AS $$ BEGIN
    DELETE FROM events WHERE sandbox = old.id;
    RETURN NULL;
END $$;
CREATE TRIGGER removed AFTER DELETE ON histories FOR EACH ROW EXECUTE FUNCTION history_removed();

CREATE TABLE settings (name word PRIMARY KEY, value TEXT NOT NULL);

CREATE TABLE objects (
    layer word PRIMARY KEY,
    digest word NOT NULL,
    size BIGINT NOT NULL,
    stored_size BIGINT NOT NULL
);
CREATE INDEX ON objects (digest);

CREATE TABLE garbage (digest word PRIMARY KEY);
CREATE FUNCTION object_changed() RETURNS TRIGGER LANGUAGE plpgsql AS $$ BEGIN
    IF TG_OP = 'INSERT' THEN
        DELETE FROM garbage WHERE digest = new.digest;
    ELSIF NOT EXISTS (SELECT FROM objects WHERE digest = old.digest) THEN
        INSERT INTO garbage VALUES (old.digest) ON CONFLICT DO NOTHING;
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER changed AFTER INSERT OR DELETE ON objects FOR EACH ROW EXECUTE FUNCTION object_changed();

CREATE TABLE blobs (
    rowid BIGINT GENERATED BY DEFAULT AS IDENTITY,
    layer word NOT NULL,
    owner word NOT NULL,
    repository word NOT NULL,
    size BIGINT NOT NULL,
    source TEXT NOT NULL,
    PRIMARY KEY (layer, owner, repository)
);

CREATE TABLE traces (layer word PRIMARY KEY, trace TEXT NOT NULL);

-- `token` is that of the process that has the name, and `until` the end of its lease.
CREATE TABLE nodes (
    id word PRIMARY KEY,
    token TEXT NOT NULL,
    until TIMESTAMPTZ NOT NULL,
    is_open BOOLEAN NOT NULL,
    report TEXT NOT NULL
) WITH (fillfactor = 20);

CREATE TABLE locks (name word PRIMARY KEY, token word NOT NULL, until TIMESTAMPTZ NOT NULL);

-- The node that has a build in its memory, or a template's uploads on its disk.
CREATE TABLE homes (name word PRIMARY KEY, node word NOT NULL, used_at TIMESTAMPTZ NOT NULL);

-- The nodes that cache a layer, in the order in which they began to.
CREATE TABLE readers (layer word PRIMARY KEY, nodes TEXT[] NOT NULL);

-- Layers with a copy that no record names, and since when no node has said that it uses them.
CREATE TABLE unused (layer word PRIMARY KEY, since TIMESTAMPTZ NOT NULL);
