shards:
  - {name: default}
queues:
  - {name: q0, resources: {gpu: {weight: 0}}}
  - {name: q1, resources: {gpu: {}}}
nodes:
  - {name: n0, resources: {gpu: 4, cpu: 8}}
  - {name: n1, resources: {gpu: 2, cpu: 32}}
jobs:
  - {name: r1, queue: q0, priority: 75, resources: {gpu: 1, cpu: 8}, replicas: 2, running: [{node: n0, gpus: []}]}
  - {name: w1, queue: q1, resources: {gpu: 2, cpu: 1}, replicas: 2, minReplicas: 1}
  - {name: w0, queue: q0}
