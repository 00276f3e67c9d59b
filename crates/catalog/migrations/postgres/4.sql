-- What the SQLite catalog gained at its version 6.

CREATE TABLE turns (
    sandbox word NOT NULL,
    number BIGINT NOT NULL,
    owner word NOT NULL,
    at BIGINT NOT NULL,
    bytes BIGINT NOT NULL,
    seconds BIGINT NOT NULL,
    expires_at BIGINT,
    layers TEXT NOT NULL,
    record TEXT NOT NULL,
    state BYTEA NOT NULL,
    PRIMARY KEY (sandbox, number)
);
CREATE INDEX ON turns (expires_at, sandbox);
CREATE INDEX ON turns USING gin ((layers::jsonb) jsonb_path_ops) WITH (gin_pending_list_limit = 512);

CREATE OR REPLACE VIEW layer_uses AS SELECT value AS layer FROM (
    SELECT layers FROM sandboxes UNION ALL SELECT layers FROM templates
    UNION ALL SELECT layers FROM cache UNION ALL SELECT layers FROM volumes
    UNION ALL SELECT layers FROM resources UNION ALL SELECT layers FROM turns
) AS records, json_each(layers);

CREATE OR REPLACE FUNCTION holder_of(layer TEXT) RETURNS TEXT LANGUAGE sql STABLE SET enable_seqscan = off AS $$
    SELECT CASE
        WHEN EXISTS (SELECT FROM templates WHERE layers::jsonb @> jsonb_build_array(layer)) THEN 'template'
        WHEN EXISTS (SELECT FROM resources WHERE layers::jsonb @> jsonb_build_array(layer)) THEN 'template'
        WHEN EXISTS (SELECT FROM turns WHERE layers::jsonb @> jsonb_build_array(layer)) THEN 'template'
        WHEN EXISTS (SELECT FROM cache WHERE layers::jsonb @> jsonb_build_array(layer)) THEN 'cache'
        WHEN EXISTS (SELECT FROM volumes WHERE layers::jsonb @> jsonb_build_array(layer)) THEN 'volume'
        WHEN EXISTS (SELECT FROM sandboxes WHERE layers::jsonb @> jsonb_build_array(layer)) THEN 'sandbox'
    END
$$;

-- A summary may hold a NUL, which PostgreSQL refuses as JSON. Its fields are in the order of their names.
ALTER TABLE histories ADD end_reason word, ADD fault word, ADD family word, ADD reward TEXT;
UPDATE histories SET end_reason = substring(summary FROM '"endReason":"(\w+)"'),
    family = substring(summary FROM '"parentSandboxID":"(\w+)","sandboxID"');
CREATE INDEX ON histories (family) WHERE family IS NOT NULL;
