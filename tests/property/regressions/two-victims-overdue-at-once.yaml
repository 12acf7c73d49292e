# Both victims of `wide` miss their deadline at the same moment.
shards:
  - {name: default}
queues:
  - {name: q}
nodes:
  - {name: a, resources: {gpu: 2}}
jobs:
  - {name: slow, queue: q, priority: 25, resources: {gpu: 1}, running: [{node: a, gpus: [0]}]}
  - {name: slower, queue: q, priority: 25, resources: {gpu: 1}, running: [{node: a, gpus: [1]}]}
  - {name: wide, queue: q, resources: {gpu: 2}}
---
stopDelays: {slow: 100, slower: 400}
