# `j5` runs when the hold is made, and waits again after the maintenance.
shards:
  - {name: default}
queues:
  - {name: q0}
  - {name: q1, priority: 50}
nodes:
  - {name: n0, resources: {gpu: 8, cpu: 16}}
jobs:
  - {name: j1, queue: q0, resources: {cpu: 4}, replicas: 3}
  - {name: j2, queue: q1, resources: {gpu: 8}}
  - {name: j3, queue: q0, resources: {cpu: 4}, timeLimit: 906}
  - {name: j5, queue: q1, resources: {gpu: 1, cpu: 4}, priority: 75, timeLimit: 7215}
reservations:
  - {name: res0, nodes: [n0], from: 7200, until: 7920}
