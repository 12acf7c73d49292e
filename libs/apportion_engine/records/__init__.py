"""What is sent between services and stored: the job record, the changes of a shard's log, and decisions.

These are immutable values that name jobs, nodes and queues, and do not point to them. `model/` has the live objects.
"""
