"""`apportion simulate`: a cluster file replayed on a virtual clock, once for each of several settings.

In the order in which they work:

    traces/     Reads the files, and turns another scheduler's trace into jobs.
    variants    Turns `--compare` and `--set` into one cluster for each combination of settings.
    overrides   Applies settings to a cluster's shards. `apportion plan` uses it too.
    comparison  Replays each variant, and measures them all over the same time.
    replay      Runs one shard with the real scheduler and applier.
    recorder    Watches a replay, and records what happens to each job and queue.
    summary     Turns those records into figures.
    report      The output's types, which are the public JSON.

`apportion_reports.simulation` turns the report into a table and an HTML page.
"""
