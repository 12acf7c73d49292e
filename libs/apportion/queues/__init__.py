"""The queue tree, and what its queues ask of the jobs that are submitted to them."""
