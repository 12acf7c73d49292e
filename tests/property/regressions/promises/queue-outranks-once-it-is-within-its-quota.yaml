# `j8` may take the hold of `j6` only after another job of its queue has ended.
shards:
  - {name: default, inQuotaReclaim: withinQuota}
queues:
  - {name: q0, resources: {gpu: {quota: 3}}}
  - {name: q1, priority: 50, resources: {gpu: {quota: 3}}}
nodes:
  - {name: n0, resources: {gpu: 2}}
  - {name: n1, resources: {gpu: 2}}
  - {name: n2, resources: {gpu: 2}}
jobs:
  - {name: j0, queue: q1, resources: {gpu: 1}, timeLimit: 1857}
  - {name: j1, queue: q0}
  - {name: j3, queue: q0, resources: {gpu: 1}, priority: 25, timeLimit: 943}
  - {name: j4, queue: q0, resources: {gpu: 1}, timeLimit: 932}
  - {name: j6, queue: q1, resources: {gpu: 2}, preemptible: false}
  - {name: j7, queue: q1, resources: {gpu: 1}, replicas: 3, minReplicas: 1, preemptible: false, duration: 3645, timeLimit: 3645}
  - {name: j8, queue: q0, resources: {gpu: 2}, timeLimit: 945}
reservations:
  - {name: res0, nodes: [n2], from: 0, until: 720}
  - {name: res1, nodes: [n0], from: 0, until: 2880, queues: [q0]}
