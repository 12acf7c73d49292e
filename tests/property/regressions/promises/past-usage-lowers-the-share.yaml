# The holder's queue loses its part of the surplus while it waits.
shards:
  - {name: default, usageHalfLife: 144000}
queues:
  - {name: q0, resources: {gpu: {}}}
  - {name: q1, resources: {gpu: {}}, usedGpuHours: 0.01}
nodes:
  - {name: n0, resources: {gpu: 2, cpu: 16}}
jobs:
  - {name: j2, queue: q0, resources: {gpu: 2}, timeLimit: 939}
  - {name: j3, queue: q0, resources: {gpu: 2}, duration: 600, timeLimit: 600}
  - {name: j6, queue: q1, resources: {gpu: 1}, duration: 600, timeLimit: 600}
