# A job that outlasts a lease, and a second that waits for its GPU.
shards:
  - {name: default}
queues:
  - {name: a}
nodes:
  - {name: n0, resources: {gpu: 1, cpu: 4, memory: 8589934592}}
jobs:
  - {name: long, queue: a, arrival: 15, duration: 900, gracePeriod: 60, resources: {gpu: 1, cpu: 1, memory: 1073741824}}
  - {name: next, queue: a, arrival: 30, duration: 10, resources: {gpu: 1, cpu: 1, memory: 1073741824}}
