"""The registry: the nodes, which agent runs each, and whether that agent is alive.

`service` connects the parts, and extends the leases when it stops. `endpoints` handles the requests about nodes,
and passes each change to the ledger. `directory` and `leases` decide, without I/O or a clock. `utilisation` adds up how
busy the GPUs are. `store` says what they need of a database, and `postgres` has all the SQL.
"""
