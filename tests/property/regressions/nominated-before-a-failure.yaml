# The second replica of `flaky` is nominated for the GPU of `slow`. Then the first fails, which frees a GPU sooner.
shards:
  - {name: default}
queues:
  - {name: q}
nodes:
  - {name: a, resources: {gpu: 1}}
  - {name: b, resources: {gpu: 1}}
jobs:
  - {name: slow, queue: q, priority: 25, resources: {gpu: 1}, running: [{node: b, gpus: [0]}]}
  - name: flaky
    queue: q
    resources: {gpu: 1}
    replicas: 2
    minReplicas: 1
    duration: 50
    exitCode: 1
    retries: 1
    running: [{node: a, gpus: [0]}]
---
stopDelays: {slow: 80}
