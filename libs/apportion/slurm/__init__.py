"""Turning a batch script that was written for Slurm into a job.

    options.py       the options of `sbatch` and `srun`, and how a command line of them is read
    values.py        counts, amounts of memory and GPUs, in Slurm's units
    directives.py    the options that a script, its command line and its environment give, each with its place
    sizes.py         nodes, tasks, CPUs, memory and GPUs
    targets.py       the queue, and the labels of the nodes
    translation.py   the job
    submitting.py    submitting it under a name that is free

The first two are also copied into each such job for its `srun`, under the rules in `apportion_agent.steps`.
"""
