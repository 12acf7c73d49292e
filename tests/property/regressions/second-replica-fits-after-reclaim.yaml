# Reclaim for the second replica of `elastic` stops all of `gang`, so the third fits without a victim of its own.
# On `large` it is charged more memory than its estimate, and more than its queue could reclaim for. Moving
# `bystander` there would lower that charge, but nothing needs to move.
shards:
  - {name: default}
queues:
  - {name: owner}
  - {name: guest, resources: {gpu: {quota: 0}}}
nodes:
  - {name: small, resources: {gpu: 2, memory: 32000}}
  - {name: large, resources: {gpu: 2, memory: 64000}}
jobs:
  - name: elastic
    queue: owner
    resources: {gpu: 1, memory: 10%}
    replicas: 3
    minReplicas: 1
    running: [{node: large, gpus: [0]}]
  - name: gang
    queue: guest
    resources: {gpu: 1}
    replicas: 2
    running: [{node: small, gpus: [0]}, {node: large, gpus: [1]}]
  - {name: bystander, queue: guest, priority: 75, resources: {gpu: 1}, running: [{node: small, gpus: [1]}]}
