# `high` would end before the maintenance if it started at once, but not after its victim's grace.
shards:
  - {name: default}
queues:
  - {name: a}
nodes:
  - {name: n0, resources: {gpu: 1}}
jobs:
  - {name: low, queue: a, resources: {gpu: 1}, priority: 25, gracePeriod: 300}
  - {name: high, queue: a, resources: {gpu: 1}, preemptible: false, arrival: 100, duration: 800, timeLimit: 800}
reservations:
  - {name: maintenance, nodes: [n0], from: 1000, until: 2000}
---
stopDelays: {low: 300}
