# The victim with the longer grace exits first. A snapshot must still give the nominated job the same latest end.
shards:
  - {name: default}
queues:
  - {name: q0}
nodes:
  - {name: n0, resources: {gpu: 8}}
jobs:
  - {name: j3, queue: q0, resources: {gpu: 1}, gracePeriod: 120}
  - {name: j8, queue: q0, resources: {gpu: 8}, priority: 75, retries: 6, timeLimit: 700}
  - {name: j11, queue: q0, resources: {gpu: 0.5}}
---
stopDelays: {j11: 30}
