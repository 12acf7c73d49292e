"""The fairness audit, and the explanations of a queue and a job. Nothing here changes a cluster.

Every input becomes a `Survey`, which has what is known of the cluster. Everything after that is pure:

    cluster files  -.                 .-> audit()         -> Report
    KAI's exports  --+-> Survey -----+--> explain_queue() -> QueueExplanation
    a live cluster -'                 '-> explain_job()   -> JobExplanation

    audit        Runs the audit. Start reading here.
    sources/     Reads each kind of input into a survey. All I/O is here.
    findings/    Works out each kind of finding, with a dry run of the real scheduler where it can.
    explain/     The explanations of one queue and of one job.
    gaps         Puts what an input uses, and the audit does not model, beside the findings that it may change.
    min_runtimes KAI's rules for minimum runtimes, for the dry run of its snapshot.
    verdict      What `--fail-on` concludes.
    overview     The figures of each queue and shard, which are also what `apportion top` shows.
    fairness     What one queue deserves, is starved of, has borrowed and leaves unused.
    demand       What waits for GPUs, by class, and within the users' caps.
    fair_shares  Fair shares for an input that has no jobs or nodes.
    tree         A shard's queues as a tree.
    survey       The input's types.
    report       The output's types, which are the public JSON.
    wording      Numbers, times and lists in sentences.

`apportion_reports.audit` turns the results into text, Markdown and HTML.
"""
