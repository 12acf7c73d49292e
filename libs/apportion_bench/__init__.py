"""The measurements behind `apportion bench`.

Each benchmark has a module of its name; `backlog` is in `latency.py`. They get their nodes and jobs from `trace.py` or
`synthetic.py`, and those that need services run them through `live_cluster.py`. `busy/` generates its own.
"""
