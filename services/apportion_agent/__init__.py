"""The agent: offers a node, or many simulated ones, and runs the jobs that the ledger places there.

    registry <--- offers, heartbeats --- sync/ <--- resources, health --- fingerprint/
    ledger  <--- reports, assignments ---> |
                                           | start, stop
                                           v
                                        drivers/ ---> shim/ ---> the job's processes

Its parts, each of which imports only those above it:

    shim/          the process that supervises one attempt, and outlives the agent
    steps/         what runs inside a job that has a script: that script, and the tasks of its `srun`
    settings.py    the agent's file and flags
    fingerprint/   what this machine has, and how healthy it is
    drivers/       running attempts: as processes, in containers, or simulated
    sync/          the lease with the registry, and the sync with the ledger. It knows a driver only by its interface.
    streams/       the clients that enter jobs, or reach their ports
    service.py     puts them together, for a real node or for simulated ones
    checkup/       what `apportion doctor` says of a node

An *attempt* is one run of one replica, and is known by the id of its allocation.
"""
