"""Finding out what this machine has, and how healthy it is. Nothing here knows how jobs are run.

Once, when the agent starts:

    machine.py            gathers the results of the next four in a `Machine`
    gpus.py               the GPUs, through NVML
    cgroups.py            the agent's own limits, and the controllers that it can use for jobs
    container_engine.py   whether Docker or Podman works
    hardware.py           the amount of each resource, and the part of it that the settings offer

Every two seconds after that:

    health.py             adds failed GPUs and pressure to the node's offer
    pressure.py           decides whether the machine is too short of memory, disk or CPU to take more jobs
"""
