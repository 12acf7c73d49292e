-- The GPU time of each leaf's jobs that was measured, and the busy part: thousandths of a GPU, times milliseconds.
CREATE TABLE usage (
    step_ms integer,
    start_ms bigint,
    queue text COLLATE "C",
    measured double precision NOT NULL,
    busy double precision NOT NULL,
    PRIMARY KEY (step_ms, start_ms, queue)
);
