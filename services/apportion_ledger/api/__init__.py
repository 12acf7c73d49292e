"""What the ledger answers: commands, queries, and the requests of agents and proposers."""
