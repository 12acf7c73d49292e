# A day on a cluster whose quotas add up to 44 GPUs, while it has 32. Nobody is above quota, and yet someone must wait.
#
#   apportion simulate infra/examples/in-quota.yaml
#
# disabled        production waits until research's and batch's jobs end.
# withinQuota     production gets its quota of 12 at once, from batch and then from research. Its peak still waits.
# strictPriority  production gets all that it asks for, and more work is lost. Batch keeps its floor of 4.

shards:
  - {name: default, minRuntime: 10m}

queues:
  - {name: production, priority: 200, resources: {gpu: {quota: 12}}}
  - {name: research, priority: 100, resources: {gpu: {quota: 20}}}
  - {name: batch, priority: 50, resources: {gpu: {quota: 12, floor: 4}}}

nodes:
  - {name: n1, resources: &node {gpu: 8}}
  - {name: n2, resources: *node}
  - {name: n3, resources: *node}
  - {name: n4, resources: *node}

jobs:
  # The night's work fills the cluster.
  - {name: pretrain, queue: research, replicas: 3, resources: {gpu: 4}, duration: 14h, gracePeriod: 2m}
  - &ablation {name: ablation-1, queue: research, resources: {gpu: 4}, duration: 9h}
  - {<<: *ablation, name: ablation-2, arrival: 30m}
  - {name: embeddings, queue: batch, replicas: 6, minReplicas: 1, resources: {gpu: 2}, duration: 10h}

  # Production asks for its quota in the morning...
  - &serve {name: serve-1, queue: production, resources: {gpu: 4}, arrival: 3h, duration: 9h}
  - {<<: *serve, name: serve-2, arrival: 3h30m}
  - {<<: *serve, name: serve-3, arrival: 4h}

  # ...and for 8 GPUs more at its peak.
  - &peak {name: peak-1, queue: production, resources: {gpu: 4}, arrival: 6h, duration: 3h}
  - {<<: *peak, name: peak-2, arrival: 6h30m}

  # Short jobs come through the day. One of them fails three times.
  - &eval {name: eval-1, queue: research, resources: {gpu: 2}, arrival: 11h, duration: 2h}
  - {<<: *eval, name: eval-2, arrival: 13h}
  - {<<: *eval, name: eval-3, arrival: 15h, duration: 20m, exitCode: 1, retries: 2}
  - {name: reindex, queue: batch, replicas: 4, resources: {gpu: 2}, arrival: 16h, duration: 4h}
