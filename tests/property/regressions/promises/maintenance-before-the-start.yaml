# The maintenance takes every fair share down to 0 for a while.
shards:
  - {name: default}
queues:
  - {name: q0}
nodes:
  - {name: n0, resources: {gpu: 4, cpu: 16}}
jobs:
  - {name: j1, queue: q0, resources: {gpu: 1}, arrival: 693, timeLimit: 7218}
  - {name: j5, queue: q0, resources: {gpu: 4}, arrival: 878}
reservations:
  - {name: res0, nodes: [n0], from: 7200, until: 7920}
