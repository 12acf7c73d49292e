-- What each queue held and asked for, its children included: thousandths of a GPU, times milliseconds.
-- Quotas and demand leave no other trace, so starvation and borrowing are added up as they happen.
CREATE TABLE levels (
    step_ms integer,
    start_ms bigint,
    queue text COLLATE "C",
    observed_ms double precision NOT NULL,
    allocated double precision NOT NULL,
    requested double precision NOT NULL,
    starved double precision NOT NULL,
    borrowed double precision NOT NULL,
    quota double precision NOT NULL, -- Infinity where it was unlimited.
    peak_requested double precision NOT NULL, -- Thousandths of a GPU.
    PRIMARY KEY (step_ms, start_ms, queue)
);

CREATE INDEX evictions_by_time ON allocations (stopping_ms) WHERE rule IS NOT NULL;
