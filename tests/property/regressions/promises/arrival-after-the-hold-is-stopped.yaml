# `j4` arrives after the hold is made and runs, until the maintenance stops it.
shards:
  - {name: default}
queues:
  - {name: q0}
  - {name: q1}
nodes:
  - {name: n0, resources: {}}
  - {name: n1, resources: {gpu: 2}}
jobs:
  - {name: j2, queue: q0, resources: {gpu: 0.5}, timeLimit: 3634}
  - {name: j4, queue: q0, arrival: 452}
  - {name: j5, queue: q1, resources: {gpu: 2}}
reservations:
  - {name: res0, nodes: [n0, n1], from: 720, until: 1440}
