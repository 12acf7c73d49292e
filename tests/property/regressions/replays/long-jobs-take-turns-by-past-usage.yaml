# Whoever runs loses its share to the other. If that restarted it, neither would ever finish.
shards:
  - {name: default, usageHalfLife: 1d}
queues:
  - {name: a, resources: {gpu: {quota: 0}}}
  - {name: b, resources: {gpu: {quota: 0}}}
nodes:
  - {name: n0, resources: {gpu: 2}}
jobs:
  - {name: wide, queue: a, resources: {gpu: 2}, duration: 3d}
  - {name: narrow, queue: b, resources: {gpu: 1}, duration: 3d}
