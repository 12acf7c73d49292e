# `j3` waits again once its first replica has succeeded. It is no later arrival.
shards:
  - {name: default}
queues:
  - {name: q0}
  - {name: q1}
  - {name: q2}
nodes:
  - {name: n1, resources: {gpu: 2, cpu: 16}}
jobs:
  - {name: j1, queue: q0, resources: {gpu: 1}, timeLimit: 7240}
  - {name: j3, queue: q2, resources: {gpu: 2}, replicas: 2, minReplicas: 1, duration: 1810}
  - {name: j5, queue: q1, resources: {gpu: 2}, timeLimit: 7222}
  - {name: j6, queue: q2, resources: {gpu: 2, cpu: 1}}
