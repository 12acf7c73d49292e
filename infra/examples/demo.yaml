# The nodes for `apportion demo --load`, in a shard of their own: apportion agent --simulate infra/examples/demo.yaml
nodes:
  - &node {name: demo-1, shard: demo, class: h100, resources: {gpu: 8, cpu: 64, memory: 512Gi}}
  - {<<: *node, name: demo-2}
  - {<<: *node, name: demo-3}
  - {<<: *node, name: demo-4}
  - {<<: *node, name: demo-5, class: a100}
  - {<<: *node, name: demo-6, class: a100}
  - {<<: *node, name: demo-7, class: a100}
  - {<<: *node, name: demo-8, class: a100}
