"""The audit's findings. Starvation is examined in stages:

    pairing      Matches each starved GPU with a borrowed one, from the queues' figures alone.
    dry_run      Runs the real scheduler, and undoes the run, to see which of those GPUs would come back.
    attribution  Credits the GPUs that changed hands in that run to the pairs.
    blockers     Says why the rest did not come back.

These modules then write the findings:

    violations   A starved queue with a borrower.
    causes       A starved queue without one.
    reservations Each reservation. It also tells the stages above which GPUs are out of a starved queue's reach.
    users        A user who is starved within a leaf.
    waste        Idle GPUs and jobs, unused quota, past starvation and evictions.
"""
