"""Keeping a node's jobs in step with what the ledger wants."""
