"""quota-ledger: queues, jobs and allocations. The only service that commits a decision."""
