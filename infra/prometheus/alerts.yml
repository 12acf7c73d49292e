# After a failover, the old leader's gauges stay for a while beside the new one's. So each is taken as `max by`.
groups:
  - name: fairness
    rules:
      - alert: QueueStarved
        # A parent is left out while one of its children is starved.
        expr: >
          max by (shard, queue) (queue_starved_gpus) > 0
          unless on (queue) label_replace(max by (parent) (queue_starved_gpus) > 0, "queue", "$1", "parent", "(.+)")
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} lacks {{ $value }} GPUs of its quota. See: apportion audit"

      - alert: GpusIdle
        # The mean keeps a short burst of work from clearing the alert.
        expr: >
          max by (queue) (queue_measured_gpus) >= 1
          and avg_over_time(max by (queue) (queue_gpu_usage)[30m:1m]) < 0.1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.queue }} holds {{ $value }} GPUs at under 10% usage. See: apportion audit"

      - alert: EvictionStorm
        # It must last longer than the window, so that one large reclaim is no storm.
        expr: >
          sum by (shard) (increase(shard_evictions_total{rule!~"drain|reservation"}[5m])) > 20
          > sum by (shard) (increase(shard_placements_total[5m])) / 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.shard }} evicts {{ printf "%.0f" $value }} replicas in 5 minutes, over half of what it places.
            See: apportion events

  - name: health
    rules:
      - alert: NodesLost
        expr: max by (shard) (shard_nodes{state="lost"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.shard }} has lost {{ $value }} of its nodes. See: apportion get nodes"

      - alert: NodesSilent
        # Nodes that fall silent all together are never counted as lost.
        expr: max by (shard) (shard_nodes{state="silent"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.shard }} does not hear from {{ $value }} of its nodes. See: apportion get nodes"

      - record: service_shard:apportion_leader:max
        # It is 0 also where no process is left to say so. The ledger tells which shards there are.
        expr: >
          max by (service, shard) (apportion_leader) or 0 * (
            absent(apportion_leader{service="ledger"})
            or absent(apportion_leader{service="registry"})
            or label_replace(group by (shard) (shard_gpus), "service", "placement", "", "")
            or label_replace(group by (shard) (shard_gpus), "service", "preemption", "", "")
          )

      - alert: NoLeader
        expr: service_shard:apportion_leader:max == 0 unless on () up{job="collector"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} has no leader{{ with $labels.shard }} for {{ . }}{{ end }}. See its log."

      - alert: CollectorDown
        expr: up{job="collector"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The collector does not answer, so no other alert can fire.
