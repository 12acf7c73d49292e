"""The checker: a second implementation of the scheduling rules, in plain and slow Python.

It imports nothing from Apportion, so that a mistake in the engine cannot hide by being made on both sides. It reads the
same cluster file, follows the engine's decisions one by one, and raises `ViolationError` at the first that breaks a
rule. It never chooses among legal decisions.

    shard_model.py    the cluster file as nodes, queues, jobs and running replicas
    times.py          when a replica ends at the latest, and what stopping it loses
    reservations.py   who may start and run on reserved nodes
    gates.py          arrays, dependencies and pauses
    occupancy.py      what the replicas leave free, and every way to place more
    shares.py         fair shares
    rules.py          who may evict or move whom
    gpu_classes.py    the same, for a claim in one GPU class
    search.py         exhaustive searches, for a needless victim and for a legal scenario that was missed
    cheapest.py       the same, for victims that lose less
    known_ends.py     whether time limits make room as soon as victims would
    plan_checker.py   follows the plans with all of the above. Start reading here.
    reasons.py        whether a pending reason is true

A violation names its invariant:

    capacity          no node or GPU is overbooked
    quota             no limit of a queue, a class or a user is exceeded, and non-preemptible jobs stay within the quota
    gang              a job starts and stops in whole increments and victim groups
    entitlement       the rules allow every eviction and every move
    over-eviction     no victim could have been spared
    futile eviction   the job that victims stop for does start
    starvation        no job waits while it fits
    turns             no job starts before one that fits, of a teammate who holds fewer GPUs
    best right        no job borrows one class while it fits within its queue's quota of another
    loop              evictions come to an end, and a nomination is kept
    shares, books     the engine's fair shares and usage equal the checker's
    arithmetic        a total never falls when something is added to it
    explanation       pending reasons are true, and equal states give equal decisions
    poison job        a job that never fits, or always fails, harms no other
    lost work         nothing is stopped for room that comes as soon anyway, and moves lose no more than they may
    reservation       only its queues use its nodes, and before it others start there only as the rule allows
    backfill          what starts in held room does not delay the holder, and only work in lent room is stopped for it
    gate              a plan starts nothing that is paused, waits for another job, or waits for its turn
    dependency        no job starts before its dependencies; what never can is cancelled, and nothing else is
    parallel          at most that many jobs of an array run, and none waits while a turn is free
    pause             a paused job gets no new replica and no hold
    demand            a gated job changes no share, and no decision about another job
    restart           a `restartAll` gang starts whole, and none of it runs on once a replica has to start again
    priority          no job starts before an equal one of a higher priority
    past usage        it equals the sum of what has run, faded, and never touches a quota

The checker follows the same policy as the engine. So it finds mistakes in the code, and not a bad policy.
"""
