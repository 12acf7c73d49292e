-- The facts that the ledger has acknowledged. A node that its agent no longer offers has no agent.
CREATE TABLE nodes (
    name text PRIMARY KEY,
    version bigint NOT NULL,
    spec jsonb NOT NULL,
    agent text,
    simulated boolean NOT NULL,
    presence text NOT NULL CHECK (presence IN ('ready', 'silent', 'lost'))
);

-- One row: the last version given out, and the facts of that version while the ledger has not answered.
CREATE TABLE push (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    version bigint NOT NULL,
    facts jsonb
);

INSERT INTO push (version) VALUES (0);
