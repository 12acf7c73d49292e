-- `spec` has times, and never lengths. A row is deleted when its reservation ends.
CREATE TABLE reservations (name text COLLATE "C" PRIMARY KEY, spec json NOT NULL);

-- The entries of the shards' logs that no other table implies: holds, backoffs and past usage. `entry` is the engine's
-- record as a JSON array, whose first element is its tag. `key` says what it is about, so a later one replaces it.
CREATE TABLE standing_entries (key text COLLATE "C" PRIMARY KEY, shard text NOT NULL, entry json NOT NULL);
