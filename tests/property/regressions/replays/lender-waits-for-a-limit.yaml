# `wide` waits last for its queue's limit, which comes free on a node that it does not hold.
shards:
  - {name: default}
queues:
  - {name: top, resources: {gpu: {limit: 15}}}
  - {name: q0, resources: {gpu: {quota: 16, limit: 8}}, parent: top}
  - {name: q1, parent: top}
nodes:
  - {name: n0, resources: {gpu: 8}}
  - {name: n1, resources: {gpu: 8}}
jobs:
  - {name: j1, queue: q1, resources: {gpu: 8}, arrival: 225, duration: 958, timeLimit: 1437.0}
  - {name: j3, queue: q0, resources: {gpu: 1}, arrival: 437, timeLimit: 1852}
  - {name: wide, resources: {gpu: 8}, replicas: 2, duration: 900, queue: q0, minReplicas: 1}
  - {name: b2, resources: {gpu: 1}, arrival: 1587, gracePeriod: 0, queue: q0}
