# `slow` is evicted twice, and takes 400 s to exit each time. Its grace period is 30 s.
shards:
  - {name: default}
queues:
  - {name: q}
nodes:
  - {name: a, resources: {gpu: 1}}
jobs:
  - {name: slow, queue: q, priority: 25, resources: {gpu: 1}, running: [{node: a, gpus: [0]}]}
  - {name: first, queue: q, resources: {gpu: 1}, duration: 50}
  - {name: second, queue: q, resources: {gpu: 1}, arrival: 500}
---
stopDelays: {slow: 400}
