-- For each agent, its shard's `lostAfter`, and the longest that it may still run jobs without hearing from the registry.
-- An agent without a row has 180 s for both.
CREATE TABLE leases (
    agent text PRIMARY KEY,
    lost_after_s double precision NOT NULL,
    longest_s double precision NOT NULL
);
