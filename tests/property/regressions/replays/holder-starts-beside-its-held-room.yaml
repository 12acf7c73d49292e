# When the maintenance ends, `first` starts on a free GPU of n0 and gives up the one that was held for it. `last` must
# get that one, and not one of n1, where the second reservation would stop it.
shards:
  - {name: default}
queues:
  - {name: team}
nodes:
  - {name: n0, resources: {gpu: 2}}
  - {name: n1, resources: {gpu: 2}}
jobs:
  - {name: first, queue: team, resources: {gpu: 1}, preemptible: false, timeLimit: 3600, duration: 900, arrival: 10}
  - {name: last, queue: team, resources: {gpu: 1}, duration: 900, arrival: 20}
reservations:
  - {name: both, nodes: [n0, n1], from: 0, until: 3600}
  - {name: later, nodes: [n1], from: 6480, until: 9360}
