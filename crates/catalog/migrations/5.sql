-- What a key keeps under a name, besides templates and volumes: images and networks. An image has
-- a row for each of its names. `id` is not unique for that reason.
CREATE TABLE resources (
    owner TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    id TEXT NOT NULL,
    layers TEXT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (owner, kind, name)
) STRICT;
CREATE INDEX resources_by_id ON resources (owner, kind, id);

-- The colon makes an image's layers count as a template's.
CREATE TRIGGER resource_added AFTER INSERT ON resources BEGIN
    INSERT INTO layer_uses
    SELECT DISTINCT value, new.owner || ' ' || new.kind || ':' || new.name FROM json_each(new.layers);
END;
CREATE TRIGGER resource_changed AFTER UPDATE OF layers ON resources BEGIN
    DELETE FROM layer_uses WHERE holder = old.owner || ' ' || old.kind || ':' || old.name;
    INSERT INTO layer_uses
    SELECT DISTINCT value, new.owner || ' ' || new.kind || ':' || new.name FROM json_each(new.layers);
END;
CREATE TRIGGER resource_removed AFTER DELETE ON resources BEGIN
    DELETE FROM layer_uses WHERE holder = old.owner || ' ' || old.kind || ':' || old.name;
END;
