# A timed hold must be made and kept by the same test of the fair share, or it is lifted and made again for ever.
shards:
  - {name: default, usageHalfLife: 6000}
queues:
  - {name: q0, resources: {gpu: {}}}
  - {name: q1}
nodes:
  - {name: n0, resources: {gpu: 4, cpu: 8, memory: 34359738368}, gpuMemory: 17179869184, labels: {class: a}, cordoned: false}
  - {name: n1, resources: {gpu: 2, cpu: 32, memory: 34359738368}, gpuMemory: 42949672960, labels: {class: a}, cordoned: false}
jobs:
  - {name: r1, queue: q1, priority: 50, resources: {gpu: 2}, preemptible: true, running: [{node: n1, gpus: [0, 1], cpuMode: dedicated}], gracePeriod: 30}
  - {name: w0, queue: q0, priority: 50, resources: {gpu: 0, cpu: 1}, replicas: 2, minReplicas: 1, require: {class: [b]}, preemptible: true, gracePeriod: 120, duration: 20, timeLimit: 20}
  - {name: w1, queue: q0, priority: 50, resources: {gpu: 0, gpuMemory: 5368709120}, preemptible: true, gracePeriod: 30, duration: 5, timeLimit: 5}
  - {name: r3, queue: q0, priority: 50, resources: {gpu: 2}, prefer: {class: [a]}, preemptible: true, running: [{node: n0, gpus: [1, 2], cpuMode: dedicated}], gracePeriod: 30, duration: 700}
  - {name: w2, queue: q0, priority: 75, resources: {gpu: 1}, preemptible: true, gracePeriod: 30, duration: 100}
  - {name: r2, queue: q1, priority: 75, resources: {gpu: 1}, prefer: {class: [a]}, preemptible: true, running: [{node: n0, gpus: [0], cpuMode: dedicated, age: 60}], gracePeriod: 30, duration: 700, timeLimit: 350.0}
  - {name: r0, queue: q0, priority: 25, resources: {gpu: 0, gpuMemory: 5368709120}, preemptible: true, running: [{node: n0, gpus: [3], cpuMode: dedicated, age: 60}], gracePeriod: 30, duration: 20}
  - {name: a0, queue: q1, priority: 75, resources: {gpu: 1}, prefer: {class: [a]}, preemptible: true, running: [], arrival: 199, gracePeriod: 0, duration: 100}
  - {name: a1, queue: q0, priority: 75, resources: {gpu: 1}, prefer: {class: [a]}, preemptible: true, running: [], arrival: 47, gracePeriod: 0, duration: 60, timeLimit: 60}
  - {name: a2, queue: q1, priority: 50, resources: {gpu: 2}, preemptible: true, running: [], arrival: 128, gracePeriod: 30}
  - {name: a3, queue: q1, priority: 50, resources: {gpu: 0, cpu: 1}, replicas: 2, minReplicas: 1, require: {class: [b]}, preemptible: true, running: [], arrival: 130, gracePeriod: 0, duration: 100}
---
stopDelays: {r1: 45, w0: 1, w1: 10, r3: 400, w2: 0, r2: 400, r0: 100, a0: 30, a1: 1, a2: 1, a3: 100}
faults:
  - [148, lost, 317]
  - [29, silent, 67]
  - [30, ready, 843]
  - [171, lost, 990]
  - [129, ready, 293]
  - [4, cordoned, 729]
  - [51, silent, 643]
  - [152, cancel, 44]
