"""Keeping a node's attempts in step with what the ledger wants. Real and simulated nodes share all of it.

reconciler.py   the state machine, without I/O: assignments and exits in, instructions and reports out
measures.py     when to tell the ledger what each attempt has used
utilisation.py  sampling how busy each attempt's GPUs are, for the audit
agent.py        the async loops around those, and the `Driver` interface through which they run attempts
"""
