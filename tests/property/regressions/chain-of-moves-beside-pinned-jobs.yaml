# `gang` needs two whole GPUs. `half` takes two on `a` but only one on `b`, once `share` has left that one.
# The 12 replicas of `pinned` come first in the victim order, and cannot go anywhere.
shards:
  - {name: default}
queues:
  - {name: q}
nodes:
  - {name: a, resources: {gpu: 4}, labels: {zone: near}}
  - {name: b, resources: {gpu: 2}, labels: {zone: near}}
  - {name: far, resources: {gpu: 12}, labels: {zone: far}}
jobs:
  - {name: share, queue: q, resources: {gpu: 0.7}, running: [{node: b, gpus: [0]}]}
  - {name: half, queue: q, resources: {gpu: 50%}, running: [{node: a, gpus: [1, 2]}]}
  - {name: pair, queue: q, resources: {gpu: 0.7}, replicas: 2, running: [{node: a, gpus: [3]}, {node: b, gpus: [1]}]}
  - {name: gang, queue: q, resources: {gpu: 1}, replicas: 2, require: {zone: [near]}}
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
