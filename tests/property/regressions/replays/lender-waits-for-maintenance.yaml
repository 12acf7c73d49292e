# `j4` cannot start while one of its nodes is in maintenance, so `j2` keeps the room that it has borrowed.
shards:
  - {name: default}
queues:
  - {name: q0}
nodes:
  - {name: n0, resources: {gpu: 4, cpu: 16}}
  - {name: n1, resources: {gpu: 4, cpu: 16}}
  - {name: n2, resources: {gpu: 4, cpu: 16}}
jobs:
  - {name: j0, queue: q0, resources: {gpu: 4, cpu: 1}, gracePeriod: 0, duration: 1829, timeLimit: 1829, checkpointEvery: 7200}
  - {name: j1, queue: q0, resources: {gpu: 4, cpu: 1}, replicas: 3, minReplicas: 1, priority: 50, preemptible: true, arrival: 0, gracePeriod: 30, duration: 64, timeLimit: 64}
  - {name: j2, queue: q0, resources: {gpu: 2, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 0, gracePeriod: 120, duration: 7255, timeLimit: 7255, checkpointEvery: 1440}
  - {name: j4, queue: q0, resources: {gpu: 4, cpu: 1}, replicas: 3, minReplicas: 3, priority: 50, preemptible: true, arrival: 0, gracePeriod: 30, duration: 7228, timeLimit: 7228}
reservations:
  - {name: res0, nodes: [n2], from: 2880, until: 5760, queues: []}
