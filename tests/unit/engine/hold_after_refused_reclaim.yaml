# `slow-1` and `slow-2` take minutes to exit. Preemption assumes that a waiting job has their GPUs already, and so
# proposes a reclaim that the ledger refuses. The hold that it proposes after that must not be lifted and made for ever.
queues:
  - {name: owner, resources: {gpu: {quota: 50%}}}
  - {name: guest, resources: {gpu: {quota: 0, weight: 2}}}
nodes:
  - {name: n0, resources: {gpu: 2, cpu: 32, memory: 64Gi}}
  - {name: n1, resources: {gpu: 4, cpu: 32, memory: 32Gi}}
  - {name: n2, resources: {gpu: 4, cpu: 32, memory: 64Gi}}
jobs:
  - {name: a, queue: owner, resources: {gpu: 1}}
  - {name: b, queue: owner, resources: {gpu: 2}}
  - {name: slow-1, queue: guest, resources: {gpu: 1}}
  - {name: slow-2, queue: guest, resources: {gpu: 1}}
  - {name: slow-3, queue: owner, resources: {gpu: 0.5}, running: [{node: n2, gpus: [3]}], duration: 100s}
  - {name: c, queue: guest, resources: {gpu: 0.7}, running: [{node: n0, gpus: [1]}]}
  - {name: d, queue: owner, priority: 75, resources: {gpu: 0.5, memory: 16Gi}, running: [{node: n0, gpus: [0]}]}
  - {name: e, queue: guest, resources: {gpu: 0.5}, running: [{node: n1, gpus: [3]}], duration: 20s}
  - {name: f, queue: guest, resources: {gpu: 0.5}, arrival: 94s}
  - {name: g, queue: guest, resources: {gpu: 1}, arrival: 58s}
  - {name: h, queue: owner, resources: {gpu: 2}, arrival: 70s}
  - {name: i, queue: guest, resources: {gpu: 2}, arrival: 40s}
  - {name: j, queue: guest, resources: {gpu: 1}, arrival: 46s}
