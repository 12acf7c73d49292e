"""The shim: a small process that supervises one attempt, and keeps doing so while the agent restarts.

The agent writes a `Spec` to the attempt's folder and starts `main.main`. The shim then:

1. makes the sandbox, and starts the job's command in it;
2. collects the job's output, enforces its limits, and obeys the agent's control bytes, which arrive on stdin;
3. waits until it has no children. It is a subreaper and inherits every orphan, so by then the whole job has gone;
4. removes the sandbox and the scratch folder, writes the file `end`, and exits.

The agent keeps renewing a file that says until when jobs may run. If that time passes, the shim stops the job by
itself, because the ledger will soon start it on another node. A job that `keeps_running` is exempt.

    main.py           the steps above
    spec.py           the files and control bytes that the agent and the shim share
    spawn.py          starting the job's main process
    person.py         the account of a personal job
    sandbox.py        limiting and killing a job that runs as plain processes
    container.py      the same for a job in a container
    users.py          an /etc/passwd and /etc/group that have the job's user
    run_image.py      the first process of a job with an image, which gives it its user
    guard.py          keeping an engine from lending root's rights to a job
    usage.py          measuring the job's CPU time and peak memory
    logs.py           rotating the job's output, and reading it back
    output_files.py   copying it to the files that the job names
    interactive/      terminals, and commands that enter the job
    scratch.py        measuring and removing the scratch folder
    process_tree.py   reading /proc
    files.py          reading and writing small files

Every job waits for this package to load, so it imports little, and nothing from outside the standard library.
"""
