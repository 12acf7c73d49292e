# `a` and `b` are spread over both nodes, and then paused. Moving either would make room for `wide`, but a move is a
# new start. So `wide` waits until one has ended.
shards:
  - {name: default, placement: spread}
queues:
  - {name: q}
nodes:
  - {name: n0, resources: {gpu: 2, cpu: 16, memory: 68719476736}}
  - {name: n1, resources: {gpu: 2, cpu: 16, memory: 68719476736}}
jobs:
  - {name: a, queue: q, arrival: 30, duration: 200, resources: {gpu: 1, cpu: 1, memory: 1073741824}}
  - {name: b, queue: q, arrival: 35, duration: 200, resources: {gpu: 1, cpu: 1, memory: 1073741824}}
  - {name: wide, queue: q, arrival: 60, duration: 20, resources: {gpu: 2, cpu: 1, memory: 1073741824}}
