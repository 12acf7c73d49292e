"""Arrays, and jobs that wait for others: what they mean in a file and in the ledger alike."""
