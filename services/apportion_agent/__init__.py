"""The agent: offers a node, or many simulated ones, and runs what the ledger places there."""
