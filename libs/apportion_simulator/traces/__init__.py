"""The jobs that another scheduler ran, as a cluster that can be replayed. docs/simulate.md has the rules.

reading       Tells a trace from a cluster file by its content, and reads both.
swf, sacct    Each reads one format into a `Trace`. `slurm_values` has sacct's times and amounts.
trace         What every format gives: jobs, and a count of the lines that were skipped.
workload      Joins a trace to a cluster, with the help of the rest.
nodes         Makes up nodes, for an input that lists none.
queues        Finds or makes up a leaf for each account.
replicas      Divides a job into replicas that fit the nodes.
names         Makes valid and unique names.
"""
