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

-- A deleted job has left the action that created it, which is the last of its name before each of its attempts. The
-- class that a node had then was not recorded, so its present one stands in.
WITH in_order AS (
    SELECT *, count(caller) OVER (PARTITION BY name ORDER BY id) AS creations FROM (
        SELECT unnest(names) AS name, id, caller FROM actions WHERE kind = 'job' AND effect = 'created'
        UNION ALL SELECT job, id, NULL FROM allocations WHERE NOT EXISTS (SELECT FROM jobs WHERE jobs.id = job_id)
    ) mixed
), of_deleted AS (
    SELECT id, max(caller) OVER (PARTITION BY name, creations) AS creator FROM in_order
), classes AS MATERIALIZED (
    SELECT name COLLATE "C" AS node, coalesce(spec ->> 'class', spec -> 'labels' ->> 'class') AS class FROM nodes
), known AS (
    SELECT allocations.id, coalesce(submitted_by, creator, 'owner') AS user_name, class
    FROM allocations LEFT JOIN jobs ON jobs.id = job_id LEFT JOIN classes USING (node)
        LEFT JOIN of_deleted ON of_deleted.id = allocations.id
)
UPDATE allocations SET user_name = known.user_name, gpu_class = class FROM known
WHERE known.id = allocations.id AND (known.user_name <> 'owner' OR class IS NOT NULL);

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
