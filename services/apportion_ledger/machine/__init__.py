"""The ledger's state machine: commands, facts, reports and plans in, a batch to commit out. It has no I/O and no clock.

Every input is checked before it changes anything, so a bad one is refused alone, and the rest of its batch commits.
"""
