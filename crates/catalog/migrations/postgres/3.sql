-- The table that the SQLite catalog gained at its version 5.

CREATE TABLE resources (
    owner word NOT NULL,
    kind word NOT NULL,
    name word NOT NULL,
    id word NOT NULL,
    layers TEXT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (owner, kind, name)
);
CREATE INDEX ON resources (owner, kind, id);
CREATE INDEX ON resources USING gin ((layers::jsonb) jsonb_path_ops) WITH (fastupdate = off);

CREATE OR REPLACE VIEW layer_uses AS SELECT value AS layer FROM (
    SELECT layers FROM sandboxes UNION ALL SELECT layers FROM templates
    UNION ALL SELECT layers FROM cache UNION ALL SELECT layers FROM volumes
    UNION ALL SELECT layers FROM resources
) AS records, json_each(layers);

CREATE OR REPLACE FUNCTION holder_of(layer TEXT) RETURNS TEXT LANGUAGE sql STABLE SET enable_seqscan = off AS $$
    SELECT CASE
        WHEN EXISTS (SELECT FROM templates WHERE layers::jsonb @> jsonb_build_array(layer)) THEN 'template'
        WHEN EXISTS (SELECT FROM resources WHERE layers::jsonb @> jsonb_build_array(layer)) THEN 'template'
        WHEN EXISTS (SELECT FROM cache WHERE layers::jsonb @> jsonb_build_array(layer)) THEN 'cache'
        WHEN EXISTS (SELECT FROM volumes WHERE layers::jsonb @> jsonb_build_array(layer)) THEN 'volume'
        WHEN EXISTS (SELECT FROM sandboxes WHERE layers::jsonb @> jsonb_build_array(layer)) THEN 'sandbox'
    END
$$;
