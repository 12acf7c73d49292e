# `wide` holds the node, and `visit` borrows its idle GPU. When `long` is cancelled, only `visit` is in the way.
shards:
  - {name: default, holdAfter: 0}
queues:
  - {name: q}
nodes:
  - {name: n0, resources: {gpu: 2, cpu: 16, memory: 68719476736}}
jobs:
  - {name: long, queue: q, arrival: 30, duration: 900, timeLimit: 1000, resources: {gpu: 1, cpu: 1, memory: 1073741824}}
  - {name: wide, queue: q, arrival: 35, duration: 20, resources: {gpu: 2, cpu: 1, memory: 1073741824}}
  - {name: visit, queue: q, arrival: 60, duration: 400, resources: {gpu: 1, cpu: 1, memory: 1073741824}}
