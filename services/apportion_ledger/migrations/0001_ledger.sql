-- Times are milliseconds since 1970. Amounts are integers: thousandths for cpu and gpu, else bytes, bits or units.
-- Each `spec` is the object of a cluster file. `position` is its place in the file order that breaks ties.

-- Every transaction checks that it follows the last one of its own epoch.
CREATE TABLE leader (epoch bigint NOT NULL, serial bigint NOT NULL, last_id bigint NOT NULL);
INSERT INTO leader VALUES (0, 0, 0);

CREATE TABLE shards (name text PRIMARY KEY, spec json NOT NULL);

CREATE TABLE queues (
    name text PRIMARY KEY,
    position bigint NOT NULL,
    parent text REFERENCES queues DEFERRABLE INITIALLY DEFERRED,
    spec json NOT NULL
);

-- The registry's facts, as far as they are committed here. A deleted node keeps its version, and has no spec.
CREATE TABLE nodes (
    name text PRIMARY KEY,
    position bigint NOT NULL,
    version bigint NOT NULL,
    spec json,
    agent text,
    simulated boolean NOT NULL,
    presence text NOT NULL
);

-- A job with an outcome starts nothing more. It has ended once it also holds nothing.
CREATE TABLE jobs (
    id bigint PRIMARY KEY,
    name text COLLATE "C" NOT NULL UNIQUE,
    queue text COLLATE "C" NOT NULL,
    spec json NOT NULL,
    -- What the scheduler needs of the spec, so that loading parses no amounts and no commands.
    priority integer NOT NULL,
    preemptible boolean NOT NULL,
    replicas integer NOT NULL,
    minimum integer NOT NULL,
    request json NOT NULL,
    grace_ms bigint NOT NULL,
    retries integer NOT NULL,
    submitted_ms bigint NOT NULL,
    outcome text,
    exit_code integer,
    reason text,
    ended_ms bigint
);
CREATE INDEX live_jobs ON jobs (id) WHERE ended_ms IS NULL;
CREATE INDEX jobs_of_queue ON jobs (queue, id);

-- Each attempt to run a replica. Rows outlive their job, queue and node, so they refer to none.
CREATE TABLE allocations (
    id bigint PRIMARY KEY,
    job_id bigint NOT NULL,
    job text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    shard text NOT NULL,
    replica integer NOT NULL,
    node text COLLATE "C" NOT NULL,
    gpus integer[] NOT NULL,
    resources jsonb NOT NULL,
    pool_cpu bigint,
    placed_ms bigint NOT NULL,
    launched_ms bigint,
    started_ms bigint,
    stopping_ms bigint,
    stop_cause text,
    rule text,
    for_job_id bigint,
    for_job text,
    lost_gpu_seconds double precision,
    reason text,
    outcome text,
    exit_code integer,
    ended_ms bigint
);
CREATE INDEX allocations_of_job ON allocations (job, id);
CREATE UNIQUE INDEX one_live_attempt ON allocations (job_id, replica, (launched_ms IS NULL)) WHERE ended_ms IS NULL;

-- The answers to recent commands, for those that are sent again.
CREATE TABLE command_keys (key text PRIMARY KEY, fingerprint text NOT NULL, receipt json NOT NULL, at_ms bigint NOT NULL);
CREATE INDEX command_keys_by_age ON command_keys (at_ms);

-- Job events that JetStream has not acknowledged yet, as a JSON list of [subject, id, event].
CREATE TABLE outbox (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, events bytea NOT NULL);
