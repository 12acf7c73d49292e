# The least that a scripted fault needs.
shards:
  - {name: default}
queues:
  - {name: a}
nodes:
  - {name: n0, resources: {gpu: 1, cpu: 4, memory: 8589934592}}
jobs:
  - {name: job, queue: a, arrival: 15, duration: 100, resources: {gpu: 1, cpu: 1, memory: 1073741824}}
