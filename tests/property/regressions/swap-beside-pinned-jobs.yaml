# `wide` needs all the memory of `b`, so `light` must go to `a`, and `trainer` must make way for it there.
# The 12 replicas of `pinned` come first in the victim order, and cannot go anywhere.
shards:
  - {name: default}
queues:
  - {name: q}
nodes:
  - {name: a, resources: {gpu: 2, cpu: 4, memory: 64}}
  - {name: b, resources: {gpu: 8, cpu: 32, memory: 32}}
  - {name: far, resources: {gpu: 12}, labels: {zone: far}}
jobs:
  - {name: light, queue: q, resources: {cpu: 0.5, memory: 16}, running: [{node: b, gpus: []}]}
  - {name: trainer, queue: q, resources: {gpu: 2, cpu: 4}, running: [{node: a, gpus: [0, 1]}]}
  - {name: wide, queue: q, resources: {cpu: 8, memory: 32}}
  - name: pinned
    queue: q
    resources: {gpu: 1}
    require: {zone: [far]}
    replicas: 12
    minReplicas: 1
    running:
      - {node: far, gpus: [0]}
      - {node: far, gpus: [1]}
      - {node: far, gpus: [2]}
      - {node: far, gpus: [3]}
      - {node: far, gpus: [4]}
      - {node: far, gpus: [5]}
      - {node: far, gpus: [6]}
      - {node: far, gpus: [7]}
      - {node: far, gpus: [8]}
      - {node: far, gpus: [9]}
      - {node: far, gpus: [10]}
      - {node: far, gpus: [11]}
