# An elastic job of the holder's own queue grows while it waits.
shards:
  - {name: default}
queues:
  - {name: q0, resources: {gpu: {}}, shrinkForWaiting: true}
  - {name: q1, priority: 100, resources: {gpu: {quota: 0, weight: 1}}, usedGpuHours: 1}
nodes:
  - {name: n0, resources: {gpu: 2, cpu: 16}}
  - {name: n1, resources: {gpu: 2, cpu: 16}}
  - {name: n2, resources: {gpu: 2, cpu: 16}}
  - {name: n3, resources: {gpu: 2, cpu: 16}}
jobs:
  - {name: j0, queue: q1, resources: {gpu: 1, cpu: 4}, replicas: 3, minReplicas: 3, priority: 50, preemptible: true, arrival: 337, gracePeriod: 0, duration: 59, timeLimit: 59}
  - {name: j1, queue: q0, resources: {gpu: 1, cpu: 8}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 356, gracePeriod: 0, duration: 7260, timeLimit: 7260}
  - {name: j2, queue: q1, resources: {gpu: 2, cpu: 1}, replicas: 4, minReplicas: 1, priority: 50, preemptible: true, arrival: 292, gracePeriod: 120, duration: 1860, timeLimit: 1860}
  - {name: j3, queue: q1, resources: {gpu: 1, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 519, gracePeriod: 30, duration: 1820, timeLimit: 1820}
  - {name: j4, queue: q0, resources: {gpu: 2, cpu: 1}, replicas: 4, minReplicas: 1, priority: 50, preemptible: true, arrival: 341, gracePeriod: 120, duration: 309, timeLimit: 309}
  - {name: j5, queue: q1, resources: {gpu: 2, cpu: 8}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 387, gracePeriod: 0, duration: 1838, timeLimit: 1838}
  - {name: j6, queue: q0, resources: {gpu: 2, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 502, gracePeriod: 120, duration: 7213, timeLimit: 7213}
  - {name: j7, queue: q0, resources: {gpu: 2, cpu: 1}, replicas: 4, minReplicas: 1, priority: 50, preemptible: true, arrival: 45, gracePeriod: 0, duration: 903, timeLimit: 903}
  - {name: j8, queue: q1, resources: {gpu: 2, cpu: 4}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 507, gracePeriod: 30, duration: 1845, timeLimit: 1845}
  - {name: j9, queue: q1, resources: {gpu: 1, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 82, gracePeriod: 30, duration: 315, timeLimit: 315}
  - {name: j10, queue: q0, resources: {gpu: 1, cpu: 8}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 328, gracePeriod: 30, duration: 911, timeLimit: 911}
  - {name: j11, queue: q0, resources: {gpu: 2, cpu: 8}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 39, gracePeriod: 120, duration: 3645, timeLimit: 3645}
  - {name: j12, queue: q0, resources: {gpu: 1, cpu: 1}, replicas: 3, minReplicas: 3, priority: 50, preemptible: true, arrival: 266, gracePeriod: 120, duration: 1822, timeLimit: 1822}
  - {name: j13, queue: q0, resources: {gpu: 2, cpu: 4}, replicas: 4, minReplicas: 1, priority: 50, preemptible: true, arrival: 147, gracePeriod: 30, duration: 48, timeLimit: 48}
  - {name: j14, queue: q1, resources: {gpu: 1, cpu: 1}, replicas: 3, minReplicas: 1, priority: 50, preemptible: true, arrival: 460, gracePeriod: 30, duration: 946, timeLimit: 946}
  - {name: j15, queue: q0, resources: {gpu: 2, cpu: 4}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 127, gracePeriod: 30, duration: 1805, timeLimit: 1805}
