"""What runs inside a job that has a `script`: the script on its first node, and the steps that `srun` starts.

Each replica's command is `node.main`. Replica 0 is the *first node*, and listens at the gang's rendezvous. The others
join it there. Once all have, it runs the script, and when that ends, so do they. For each step, `srun` asks the first
node where its tasks go, and then has one connection to a node for each task.

All of this is the job's own processes, with its user, its cgroup and its limits. So it needs no credential, and goes on
while the agent restarts.

    node.py        one replica, from joining to its end
    layout.py      which nodes, CPUs and GPUs a step gets
    task.py        a node's side of one task
    srun.py        the command, and its options
    step.py        srun's side of the tasks: their input, output, signals and exit status
    scontrol.py    `scontrol show hostnames`
    link.py        connections that only the job can open
    files.py       what the agent tells a replica, and the replica its `srun`
    variables.py   the SLURM_ variables that depend on its nodes

The job's user may be unable to read the agent's installation, or to run its Python. So `drivers/scripts.py` copies
these modules into the scratch folder, and they run on any Python from 3.9. They import only the standard library, and
`options` and `values` from `apportion.slurm`.
"""
