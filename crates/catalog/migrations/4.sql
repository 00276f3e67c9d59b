-- Webhook notices that their receiver has not yet taken, in the order of `rowid`. `hook` is the
-- SHA-256 of its URL, and `at` is in seconds.
CREATE TABLE notices (
    hook TEXT NOT NULL,
    id TEXT NOT NULL,
    node TEXT NOT NULL,
    sandbox TEXT NOT NULL,
    body TEXT NOT NULL,
    at INTEGER NOT NULL,
    PRIMARY KEY (hook, id)
) STRICT;
CREATE INDEX notices_in_order ON notices (hook);
CREATE INDEX notices_by_age ON notices (at);

-- Requests that came with an Idempotency-Key. `answer` is null until the work is done.
CREATE TABLE requests (
    owner TEXT NOT NULL,
    key TEXT NOT NULL,
    digest TEXT NOT NULL,
    answer TEXT,
    at INTEGER NOT NULL,
    PRIMARY KEY (owner, key)
) STRICT;
CREATE INDEX requests_by_age ON requests (at);
