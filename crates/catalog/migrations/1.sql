-- `record` is versioned JSON, `state` a VM's device state, and `layers` a JSON array of the IDs
-- of the layers that the row needs. Triggers mirror those into `layer_uses`, so that every change
-- is a single statement.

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
