-- An array has a row of its own, which is never scheduled: it has the spec, the `array_size`, and in the end an outcome.
-- Each of its members has the `array_name`, and an empty spec.
--
-- A job that is run again gets a new row. `first_id` is the id of its first run, if that is not its own.
--
-- `awaited` lists [id, name, condition] for each dependency that had not ended when the job was submitted. A job
-- `is_blocked` while it waits for one of those, or for its turn in its array. `ready_ms` is when it last stopped being
-- blocked or paused.
ALTER TABLE jobs
    ADD array_name text COLLATE "C",
    ADD array_size integer,
    ADD first_id bigint,
    ADD awaited json,
    ADD is_blocked boolean,
    ADD paused_by text,
    ADD ready_ms bigint;
CREATE INDEX live_arrays ON jobs (id) WHERE array_size IS NOT NULL AND ended_ms IS NULL;

-- `run` counts the runs of its job's name from 1. An attempt `is_void` if it succeeded, but its gang has restarted since.
ALTER TABLE allocations ADD run integer, ADD is_void boolean;
