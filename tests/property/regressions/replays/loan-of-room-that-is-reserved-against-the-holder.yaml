# The held places are empty, but reserved for the borrower's queue. Taking the loan back would only repeat it.
shards:
  - {name: default, inQuotaReclaim: disabled, minRuntime: 0, maxMoveLoss: 0, usageHalfLife: 144000}
queues:
  - {name: q0, priority: 100, resources: {gpu: {quota: 0, weight: 1}}}
  - {name: q1, priority: 100, resources: {gpu: {quota: 1, weight: 1}}, usedGpuHours: 100}
nodes:
  - {name: n0, resources: {gpu: 4, cpu: 16}}
  - {name: n1, resources: {gpu: 4, cpu: 16}}
jobs:
  - {name: j0, queue: q1, resources: {gpu: 1, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 0, gracePeriod: 120, duration: 349, timeLimit: 349, checkpointEvery: 7200}
  - {name: j1, queue: q0, resources: {gpu: 1, cpu: 4}, replicas: 3, minReplicas: 3, priority: 50, preemptible: false, arrival: 0, gracePeriod: 120, duration: 7226, timeLimit: 7226, checkpointEvery: 144}
  - {name: j2, queue: q0, resources: {gpu: 1, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: false, arrival: 0, gracePeriod: 0, duration: 7227, timeLimit: 7227}
  - {name: j3, queue: q0, resources: {gpu: 1, cpu: 8}, replicas: 3, minReplicas: 3, priority: 50, preemptible: true, arrival: 0, gracePeriod: 30, duration: 7227, timeLimit: 7227, checkpointEvery: 1440}
  - {name: j4, queue: q0, resources: {gpu: 4, cpu: 4}, replicas: 2, minReplicas: 2, priority: 50, preemptible: false, arrival: 0, gracePeriod: 30, duration: 308, timeLimit: 308, checkpointEvery: 7200}
  - {name: j5, queue: q1, resources: {gpu: 4, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: false, arrival: 0, gracePeriod: 30, duration: 938, timeLimit: 938, checkpointEvery: 1440}
  - {name: j6, queue: q0, resources: {gpu: 1, cpu: 1}, replicas: 3, minReplicas: 3, priority: 50, preemptible: true, arrival: 0, gracePeriod: 30, duration: 3606, timeLimit: 3606}
  - {name: j7, queue: q0, resources: {gpu: 4, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 0, gracePeriod: 30, duration: 1856, timeLimit: 1856, checkpointEvery: 144}
  - {name: j8, queue: q0, resources: {gpu: 0.5, cpu: 4}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 0, gracePeriod: 120, duration: 7217, timeLimit: 7217}
  - {name: j9, queue: q0, resources: {gpu: 4, cpu: 8}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 0, gracePeriod: 30, duration: 7205, timeLimit: 7205, checkpointEvery: 7200}
  - {name: j10, queue: q1, resources: {gpu: 1, cpu: 8}, replicas: 3, minReplicas: 3, priority: 50, preemptible: true, arrival: 0, gracePeriod: 0, duration: 7226, timeLimit: 7226, checkpointEvery: 1440}
  - {name: j11, queue: q1, resources: {gpu: 1, cpu: 4}, replicas: 1, minReplicas: 1, priority: 50, preemptible: false, arrival: 0, gracePeriod: 30, duration: 51, timeLimit: 51}
reservations:
  - {name: res0, nodes: [n0, n1], from: 720, until: 3600, queues: [q1]}
  - {name: res1, nodes: [n0, n1], from: 10800, until: 13680, queues: [q0]}
  - {name: res2, nodes: [n1], from: 13680, until: 14400, queues: [q0, q1]}
---
stopDelays: {j0: 0, j1: 120, j2: 0, j3: 30, j4: 0, j5: 0, j6: 30, j7: 0, j8: 0, j9: 0, j10: 0, j11: 30}
faults: []
