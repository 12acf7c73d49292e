"""Reading a KAI Scheduler cluster from what it exports. docs/kai.md has the rules. Start reading at `reader`.

Any of the inputs may be missing. Each adds what it can to the survey, and a note says what to add for the rest.

    Parsing      inputs, export, objects, quantities (Kubernetes objects); series (Prometheus text)
    Prometheus   prometheus (the HTTP client), queries (the PromQL)
    Queues       queues (from Queue objects), gauges (from metrics), window (their history)
    Dry run      snapshot, workloads, nodes (KAI's snapshot as a cluster file)
    The rest     dcgm (utilisation), evictions, notes
"""
