# The first job of a key is passed over by itself, and a later one of a lower priority fails. The key must sit out.
shards:
  - {name: default, inQuotaReclaim: strictPriority}
queues:
  - {name: q0, priority: 200}
  - {name: q1, parent: q0}
  - {name: q3}
  - {name: q4, priority: 200, resources: {gpu: {}}}
nodes:
  - {name: n2, resources: {}}
  - {name: n3, resources: {gpu: 4}}
jobs:
  - {name: w0, queue: q4, resources: {gpu: 1}, cpuMode: shared}
  - {name: r4, queue: q4, priority: 25, resources: {gpu: 1}, cpuMode: shared}
  - {name: a1, queue: q3, resources: {gpu: 2}}
  - {name: a3, queue: q3, resources: {gpu: 1}, arrival: 141}
  - {name: a4, queue: q1, resources: {gpu: 2}}
---
stopDelays: {w0: 45}
faults:
  - [117, move, 83]
