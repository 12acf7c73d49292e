-- A job's user is also the eleventh element of its `record`. `account` is the Unix account that it runs as, which only
-- a personal credential sets. `cancelled_by` is a user too.
ALTER TABLE jobs ADD user_name text COLLATE "C" NOT NULL DEFAULT 'owner', ADD account text, ADD cancelled_by text;

UPDATE jobs SET user_name = submitted_by, record = (
    left(record::text, -1) || repeat(',null', 10 - json_array_length(record)) || ',' || to_json(submitted_by) || ']'
)::json
WHERE submitted_by IS NOT NULL;

-- `gpu_class` is the node's label `class` when the allocation was placed. The next three are what its agent has
-- measured. The last two repeat `resources`, since reading that would take half the time of a report of usage.
ALTER TABLE allocations
    ADD user_name text COLLATE "C" NOT NULL DEFAULT 'owner',
    ADD gpu_class text COLLATE "C",
    ADD cpu_ms bigint,
    ADD peak_memory bigint,
    ADD gpu_utilisation double precision,
    ADD gpu_amount double precision GENERATED ALWAYS AS ((resources -> 'gpu')::bigint) STORED,
    ADD cpu_amount double precision GENERATED ALWAYS AS ((resources -> 'cpu')::bigint) STORED;

UPDATE allocations SET user_name = submitted_by FROM jobs WHERE jobs.id = job_id AND submitted_by IS NOT NULL;

-- A deleted job has left the action that created it: the one of its name between its own id and its attempts' ids.
UPDATE allocations SET user_name = caller
FROM actions, unnest(names) AS created (name)
WHERE kind = 'job' AND effect = 'created' AND caller <> 'owner' AND user_name = 'owner'
    AND created.name = job AND actions.id BETWEEN job_id AND allocations.id;

-- The class that a node had then was not recorded, so its present one stands in.
UPDATE allocations SET gpu_class = class
FROM (SELECT name, coalesce(spec ->> 'class', spec -> 'labels' ->> 'class') AS class FROM nodes) classed
WHERE classed.name COLLATE "C" = node AND class IS NOT NULL;

-- What the allocations that retention has deleted add up to, for each day in UTC. Each sum is in thousandths of a GPU
-- or a CPU, times milliseconds. `gpu_class` is empty for nodes without a class.
CREATE TABLE usage_days (
    day_ms bigint,
    user_name text COLLATE "C",
    queue text COLLATE "C",
    gpu_class text COLLATE "C",
    gpu double precision NOT NULL,
    cpu double precision NOT NULL,
    lost double precision NOT NULL,
    measured double precision NOT NULL,
    idle double precision NOT NULL,
    PRIMARY KEY (day_ms, user_name, queue, gpu_class)
);
