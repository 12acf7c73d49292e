"""What leaves the ledger after a commit: job events, and each shard's log."""
