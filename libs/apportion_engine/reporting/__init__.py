"""What users are told: why a job waits, why it was evicted, and what queues and nodes use. Nothing here decides."""
