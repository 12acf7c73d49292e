"""The ledger's state machine: commands, facts, reports and plans in, a batch to commit out. It has no I/O and no clock.

Whatever refuses an input does so before it changes anything, so a bad one fails alone in its batch.
"""
