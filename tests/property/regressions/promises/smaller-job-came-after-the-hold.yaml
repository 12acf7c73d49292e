# Under `smallestFirst`, `j12` may take the hold of `j10`.
shards:
  - {name: default, order: smallestFirst}
queues:
  - {name: q0}
nodes:
  - {name: n1, resources: {gpu: 8}}
jobs:
  - {name: j4, queue: q0, resources: {gpu: 1}, timeLimit: 3604}
  - {name: j5, queue: q0, resources: {gpu: 1}, replicas: 3, timeLimit: 3600}
  - {name: j6, queue: q0, resources: {gpu: 1}, replicas: 3, timeLimit: 3652}
  - {name: j10, queue: q0, resources: {gpu: 2}}
  - {name: j12, queue: q0, resources: {gpu: 8}, arrival: 486, timeLimit: 85}
