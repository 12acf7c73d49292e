"""The ledger's tables in Postgres."""
