"""Running attempts. There are two implementations of `sync.agent.Driver`:

    simulated.py      an attempt is only a timer
    processes.py      an attempt is a process or a container on this machine, supervised by a shim

The other modules serve `processes.py`:

    data_dir.py       the agent's folder, which has a subfolder for each attempt
    attempt.py        one such subfolder, and the pipes to its shim
    gpu_mean.py       how busy its GPUs have been
    spec_builder.py   turns the ledger's `Launch` into the shim's `Spec`, with the help of these five:
    accounts.py       the user that a job runs as
    cores.py          the hardware threads that it runs on
    mig.py            the MIG instances that it gets
    containers.py     the command line for Docker or Podman
    rendezvous.py     the address at which a gang's replicas meet
"""
