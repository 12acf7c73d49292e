# One moment of a cluster with something of everything for the audit to find.
#
#   apportion audit --from infra/examples/audit.yaml

queues:
  - {name: research, resources: {gpu: {quota: 24}}}
  - {name: vision, parent: research, resources: {gpu: {quota: 16}}}
  - {name: speech, parent: research, resources: {gpu: {quota: 8}}}
  - {name: batch, minRuntime: 1h, resources: {gpu: {quota: 8}}}
  - {name: archive, resources: {gpu: {quota: 8}}}

nodes:
  - {name: n1, resources: &node {gpu: 8}}
  - {name: n2, resources: *node}
  - {name: n3, resources: *node}
  - {name: n4, resources: *node}
  - {name: n5, resources: *node}

jobs:
  - {name: pretrain, queue: vision, replicas: 4, minReplicas: 1, resources: &four {gpu: 4}, gpuUsage: 0.9, running: [{node: n1}]}
  - {name: transcribe, queue: speech, resources: *four, gpuUsage: 0.7, running: [{node: n1}]}
  - {name: notebook, queue: archive, resources: {gpu: 8}, gpuUsage: 0.03, running: [{node: n2}]}
  - {name: sweep, queue: batch, resources: {gpu: 8}, gpuUsage: 0.8, running: [{node: n3, age: 5h}]}
  - {name: embed, queue: batch, replicas: 2, resources: {gpu: 8}, gpuUsage: 0.8, running: [{node: n4, age: 20m}, {node: n5, age: 20m}]}
