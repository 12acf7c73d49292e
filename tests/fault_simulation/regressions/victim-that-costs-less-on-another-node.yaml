# `whole-node` starts on the large node, where it uses more than its queue's share, so `gang` reclaims from it. Then
# `four` takes what is left there. On the small node, `whole-node` would be within its quota, so it could reclaim in
# turn. That would evict `gang`, which has just started a replica there.
shards:
  - {name: default, placement: binpack}
queues:
  - {name: a, priority: 50, resources: {gpu: {quota: 6, weight: 1}}}
  - {name: b, priority: 100, resources: {gpu: {quota: 2, weight: 1}}}
nodes:
  - {name: small, resources: {gpu: 4, cpu: 16, memory: 68719476736}}
  - {name: large, resources: {gpu: 8, cpu: 16, memory: 68719476736}}
jobs:
  - {name: one, queue: b, arrival: 30, duration: 200, resources: {gpu: 1, cpu: 1, memory: 1073741824}}
  - {name: two, queue: b, arrival: 35, duration: 200, resources: {gpu: 2, cpu: 1, memory: 1073741824}}
  - {name: whole-node, queue: a, arrival: 60, duration: 200, resources: {gpu: 100%, cpu: 1, memory: 1073741824}}
  - {name: four, queue: b, arrival: 75, duration: 200, resources: {gpu: 4, cpu: 1, memory: 1073741824}}
  - {name: gang, queue: b, arrival: 90, duration: 200, replicas: 3, resources: {gpu: 1, cpu: 1, memory: 1073741824}}
