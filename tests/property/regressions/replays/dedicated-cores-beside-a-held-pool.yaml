# The hold overbooks the shared pool, of which a job on dedicated cores takes nothing.
shards:
  - {name: default}
queues:
  - {name: q0}
  - {name: q2}
nodes:
  - {name: n1, resources: {gpu: 2, cpu: 32}, sharedCpu: {cores: 8}}
jobs:
  - {name: w1, queue: q0, resources: {cpu: 8}}
  - {name: r0, queue: q0, resources: {gpu: 1, cpu: 0.5}, cpuMode: shared, running: [{node: n1, cpuMode: dedicated}]}
  - {name: w0, queue: q2, resources: {gpu: 2, cpu: 8}, cpuMode: shared}
  - {name: r4, queue: q0, resources: {cpu: 8}}
  - {name: a1, queue: q0, resources: {cpu: 8}, arrival: 127, duration: 20, exitCode: 1, retries: 3}
