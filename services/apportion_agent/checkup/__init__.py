"""The checks of `apportion doctor` on a node. They use the agent's own probes and settings, and start no agent.

node.py            runs them all, and says what the agent would offer
gpus.py            the driver, each GPU, and their device files
containers.py      the engine, and whether it can give a container GPUs
host.py            cgroups, the systemd unit, the jobs' users, the folders and InfiniBand
people.py          whether personal jobs can run as their accounts
trial.py           starts real jobs, if the admin asks. Nothing else here changes the machine.
trial_program.py   what those jobs run
"""
