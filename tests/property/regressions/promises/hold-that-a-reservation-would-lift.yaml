# A hold must be made and kept by the same test of reserved nodes, or it is lifted and made again for ever.
shards:
  - {name: default}
queues:
  - {name: q0, priority: 100, resources: {gpu: {quota: 2, limit: unlimited}}}
  - {name: q1, priority: 100, resources: {gpu: {quota: 4, limit: unlimited}}}
nodes:
  - {name: n0, resources: {gpu: 4, cpu: 16}}
jobs:
  - {name: j0, queue: q1, resources: {gpu: 1, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: false, arrival: 0, gracePeriod: 30, duration: 63, timeLimit: 63}
  - {name: j1, queue: q0, resources: {gpu: 1, cpu: 1}, replicas: 3, minReplicas: 1, priority: 50, preemptible: false, arrival: 0, gracePeriod: 0, duration: 920, timeLimit: 920}
  - {name: j2, queue: q0, resources: {gpu: 1, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: false, arrival: 0, gracePeriod: 30, duration: 3622, timeLimit: 3622}
  - {name: j3, queue: q0, resources: {gpu: 4, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: false, arrival: 0, gracePeriod: 30, duration: 86, timeLimit: 86}
  - {name: j4, queue: q0, resources: {gpu: 1, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: false, arrival: 0, gracePeriod: 30, duration: 1827, timeLimit: 1827}
  - {name: j5, queue: q1, resources: {gpu: 4, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 0, gracePeriod: 30, duration: 7236, timeLimit: 7236}
  - {name: j6, queue: q1, resources: {gpu: 1, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 0, gracePeriod: 30, duration: 346, timeLimit: 346}
  - {name: j7, queue: q0, resources: {gpu: 1, cpu: 1}, replicas: 3, minReplicas: 3, priority: 50, preemptible: true, arrival: 0, gracePeriod: 30, duration: 30, timeLimit: 30}
  - {name: j8, queue: q0, resources: {gpu: 4, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 0, gracePeriod: 120, duration: 40, timeLimit: 40}
  - {name: j9, queue: q1, resources: {gpu: 2, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 0, gracePeriod: 0, duration: 3629, timeLimit: 3629}
  - {name: j10, queue: q1, resources: {gpu: 1, cpu: 1}, replicas: 3, minReplicas: 1, priority: 50, preemptible: false, arrival: 0, gracePeriod: 30, duration: 350, timeLimit: 350}
  - {name: j11, queue: q0, resources: {gpu: 1, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: false, arrival: 0, gracePeriod: 30, duration: 7247, timeLimit: 7247}
  - {name: j12, queue: q0, resources: {gpu: 2, cpu: 1}, replicas: 1, minReplicas: 1, priority: 50, preemptible: true, arrival: 0, gracePeriod: 30, duration: 927, timeLimit: 927}
reservations:
  - {name: res0, nodes: [n0], from: 2880, until: 3600, queues: []}
