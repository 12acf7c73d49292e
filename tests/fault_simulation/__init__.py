"""The fault simulation: the real services and agents in one thread, on a virtual clock, under random faults.

A seed picks a small cluster, its commands and its faults, and always gives the same run:

    cluster = Cluster(seed=7).run()  # Raises ViolationError at the first broken invariant.
    cluster.history                  # Every fault, takeover and commit, with its time.

Nothing is patched. The services are passed these stand-ins:

    clock.py      virtual time, and an event loop for each process, which can be frozen or killed
    network.py    NATS, whose messages can be lost, repeated and delayed
    postgres.py   connections and leaders' locks, which can be lost
    stores.py     the ledger's tables
    registry_store.py   the registry's
    machines.py   the nodes, and the jobs' processes

These drive a run:

    workload.py   the nodes, queues, jobs and commands, from a seed or a file
    pipelines.py  its arrays and dependencies, and the commands that change jobs
    faults.py     what goes wrong, and when
    hosts.py      starting and restarting each service
    cluster.py    all of it together, with the user who sends the commands

And checkers/ judges it, with a model of its own:

    model.py      the first shard, as of the last commit
    runs.py       what the commands ask of each job, in every shard
    promises.py   checks dependencies, arrays, pauses, endings and events against that
    hooks.py      which command or decision caused each change
    commits.py    checks each change that reaches the store
    reservations.py   which commands about reservations must be accepted
    states.py     checks the services' states, and the proposers' plans
    outside.py    checks the jobs' processes, and the answers to commands
    checker.py    calls those, and checks that all work finishes once the faults stop

What a seed does changes with the services' timing and with the generators, so do not keep a seed as a regression test.
Write its cluster to regressions/, and script its fault in test_regressions.py. test_outages.py has such a script for
each rule of the leases.
"""
