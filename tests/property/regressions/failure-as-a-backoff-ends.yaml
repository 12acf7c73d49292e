# One replica fails at 99 s, and the job backs off for 1 s. The other fails at 100 s, just as that pause ends.
shards:
  - {name: default}
queues:
  - {name: q}
nodes:
  - {name: a, resources: {gpu: 2}}
jobs:
  - name: flaky
    queue: q
    resources: {gpu: 1}
    replicas: 2
    minReplicas: 1
    duration: 100
    exitCode: 1
    retries: 2
    running: [{node: a, gpus: [0], age: 1}, {node: a, gpus: [1], age: 0}]
