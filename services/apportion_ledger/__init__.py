"""The quota ledger: it owns queues, jobs and allocations, and is the only service that commits a decision.

request ---> api/ ---> commit_loop.py ---> machine/ ---> storage/ ---> events/
                       makes a batch       applies it    commits it    publishes it

machine/        the state machine, which has no I/O and no clock
storage/        the tables in Postgres: committing, loading and retention
events/         job events, and each shard's log
webhooks/       sending job events to the queues' webhooks
commit_loop.py  the one loop that changes the state
reads/          how reads avoid delaying that loop
api/            the handlers of requests
core.py         what scheduling needs of the above, with the store and the clock passed in
accounting/     usage over time, and metrics
service.py      all of it, on Postgres and JetStream
"""
