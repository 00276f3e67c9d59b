-- The state after each command, of the sandboxes that keep turns. `at` is in microseconds.
-- `expires_at` is null while the sandbox lives, and is then set `seconds` after its end.
CREATE TABLE turns (
    sandbox TEXT NOT NULL,
    number INTEGER NOT NULL,
    owner TEXT NOT NULL,
    at INTEGER NOT NULL,
    bytes INTEGER NOT NULL,
    seconds INTEGER NOT NULL,
    expires_at INTEGER,
    layers TEXT NOT NULL,
    record TEXT NOT NULL,
    state BLOB NOT NULL,
    PRIMARY KEY (sandbox, number)
) STRICT;
CREATE INDEX turns_by_expiry ON turns (expires_at, sandbox);

-- The colon makes a turn's layers count as a template's.
CREATE TRIGGER turn_added AFTER INSERT ON turns BEGIN
    INSERT INTO layer_uses SELECT DISTINCT value, new.sandbox || ' turn:' || new.number FROM json_each(new.layers);
END;
CREATE TRIGGER turn_removed AFTER DELETE ON turns BEGIN
    DELETE FROM layer_uses WHERE holder = old.sandbox || ' turn:' || old.number;
END;

-- What records are found by, repeated from their summaries. `family` is the first of a fork's
-- ancestors. `reward` is a JSON number, and is only here.
ALTER TABLE histories ADD end_reason TEXT;
ALTER TABLE histories ADD fault TEXT;
ALTER TABLE histories ADD family TEXT;
ALTER TABLE histories ADD reward TEXT;
UPDATE histories SET end_reason = summary->>'endReason', family = summary->>'parentSandboxID';
CREATE INDEX histories_by_family ON histories (family) WHERE family IS NOT NULL;
