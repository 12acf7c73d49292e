"""Apportion's contracts and its client.

Public, and kept working by later releases:

    client.py        the async client
    blocking.py      the same without asyncio
    cluster.py       shards, queues, nodes, jobs and reservations, as people write them
    clusterfile.py   loading and dumping those as YAML or JSON
    messages.py      the requests and replies of the API
    views.py         jobs, queues, nodes and allocations, as Apportion reports them
    events.py        job events
    interactive/     a process in a job, as `Client.enter` and `Client.exec` return it
    errors.py        the exceptions, with their codes and exit statuses

Private:

    model.py         the base classes of all the models, and their validation messages
    amounts.py       amounts such as "4Gi"
    durations.py     lengths of time such as "1h30m", and times
    resources.py     the `resources` mappings of jobs, nodes and queues
    mistakes/        warnings for input that is legal, but surely a mistake
    jobs/            the small languages of a job's fields, such as the indices of an array
    pipelines/       arrays, and jobs that wait for others
    slurm/           turning a batch script into a job
    queues/          checking the queue tree, what a queue asks of the jobs that are submitted to it, and its webhook
    reservations.py  checking reservations
    documents.py     strict YAML and JSON readers
    assembly.py      validating documents, and joining them into one cluster
    subjects.py      the NATS subjects of the API
    callers.py       who sent a request, and with what role
    home.py          finding the cluster's URLs
    words.py         shared wording
    wire/            the connection to NATS, large messages, and streams into jobs

Nothing is imported here, so that the engine can use the contracts without loading a network library.
"""
