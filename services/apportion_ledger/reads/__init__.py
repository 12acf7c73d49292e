"""How the ledger answers reads without delaying a commit.

The ledger has one thread and one copy of its state. A second copy that followed the log would double its memory, and a
reading thread would compete with commits for the GIL. So each kind of work that a read needs has its own way:

    tables.py   SQL runs on a small pool of connections, never on the one that commits.
    slices.py   Turning rows into JSON runs on the event loop, a millisecond at a time, and gives way to commits.
    memory.py   A read of the state runs between two batches if it is quick. Otherwise it runs in a forked process,
    fork.py     which sees the state as it was after one batch while the ledger commits the next ones.

`get jobs` uses all three. One statement reads a page of jobs with their allocations, a read of the state explains why
the pending ones wait, and the page is encoded in slices.

Every read sees only whole, committed batches, including each one that was acknowledged before the read arrived. It is
answered only if Postgres confirms, after its arrival, that no other ledger has taken over.
"""
