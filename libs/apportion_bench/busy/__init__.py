"""`apportion bench busy`: full, fragmented clusters, nodes that all differ, and many distinct requests.

    workloads      Generates the clusters. `Size` scales them down.
    command        Times an `apportion` command on a generated file.
    planning       The cases `plan` and `shapes`.
    node_changes   The case `nodes`.
    simulation     The case `simulate`.
    live           The cases `reclaim` and `flood`.
    cases          Names the cases, with their methods.

Each case raises ApportionError if it did not do the work that it is meant to time.
"""
