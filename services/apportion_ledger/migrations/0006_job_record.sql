-- A job's scheduling fields become one column, `record`, which is the engine's `JobRecord` as a JSON array. Its first
-- element is its version. Changing a column's type rewrites the table once, and leaves no dead rows as an UPDATE would.
ALTER TABLE jobs ALTER request TYPE json USING (
    '[1,' || priority || ',' || preemptible::text || ',' || replicas || ',' || minimum || ',' || request::text || ','
    || grace_ms || ',' || retries || ']'
)::json;
ALTER TABLE jobs RENAME request TO record;
ALTER TABLE jobs DROP priority, DROP preemptible, DROP replicas, DROP minimum, DROP grace_ms, DROP retries;
