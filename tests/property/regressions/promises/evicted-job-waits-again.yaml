# `j5` is evicted after the hold is made. It is no later arrival.
shards:
  - {name: default}
queues:
  - {name: q0}
  - {name: q1, resources: {gpu: {}}}
nodes:
  - {name: n0, resources: {gpu: 2, cpu: 16}}
  - {name: n1, resources: {gpu: 2, cpu: 16}}
jobs:
  - {name: j0, queue: q1, resources: {gpu: 2}, arrival: 397}
  - {name: j2, queue: q0, resources: {gpu: 0.5}}
  - {name: j3, queue: q1, resources: {gpu: 1}, timeLimit: 911}
  - {name: j4, queue: q0, resources: {gpu: 0.5, cpu: 1}, preemptible: true, arrival: 452, gracePeriod: 0, duration: 1806, timeLimit: 1806}
  - {name: j5, queue: q1, resources: {gpu: 2, cpu: 1}, replicas: 2, minReplicas: 1, priority: 50, preemptible: true, arrival: 349, gracePeriod: 30, duration: 1829, timeLimit: 1829}
  - {name: j6, queue: q0, resources: {gpu: 0.5, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 311, gracePeriod: 30, duration: 306, timeLimit: 306}
---
stopDelays: {j0: 30, j1: 0, j2: 120, j3: 120, j4: 0, j5: 30, j6: 0}
faults: []
