-- The tables that the SQLite catalog gained at its version 4.

CREATE TABLE notices (
    rowid BIGINT GENERATED ALWAYS AS IDENTITY,
    hook word NOT NULL,
    id word NOT NULL,
    node word NOT NULL,
    sandbox word NOT NULL,
    body TEXT NOT NULL,
    at BIGINT NOT NULL,
    PRIMARY KEY (hook, id)
);
CREATE INDEX ON notices (hook, rowid);
CREATE INDEX ON notices (at);

CREATE TABLE requests (
    owner word NOT NULL,
    key word NOT NULL,
    digest TEXT NOT NULL,
    answer TEXT,
    at BIGINT NOT NULL,
    PRIMARY KEY (owner, key)
);
CREATE INDEX ON requests (at);
