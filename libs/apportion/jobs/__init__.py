"""What the fields of a job mean together, for files and for the ledger alike."""
