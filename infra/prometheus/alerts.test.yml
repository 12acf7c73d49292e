# promtool test rules infra/prometheus/alerts.test.yml
# `old` and `new` are a ledger and its successor, whose series overlap.
rule_files: [alerts.yml]

tests:
  - name: starvation that lasts, through a failover, for the lowest queue that has it
    interval: 1m
    input_series:
      - {series: 'queue_starved_gpus{shard="s", queue="team", parent="lab", instance="old"}', values: 4x9 stale}
      - {series: 'queue_starved_gpus{shard="s", queue="team", parent="lab", instance="new"}', values: _x9 4x20 0x5}
      - {series: 'queue_starved_gpus{shard="s", queue="lab"}', values: 4x29 0x5}
      - {series: 'queue_starved_gpus{shard="s", queue="org"}', values: 2x29 0x5}
      - {series: 'queue_starved_gpus{shard="s", queue="no-quota", parent="org"}', values: 0x35}
      - {series: 'queue_starved_gpus{shard="s", queue="now-and-then"}', values: 8x10 0 8x10 0 8x10}
    alert_rule_test:
      - {alertname: QueueStarved, eval_time: 14m}
      - alertname: QueueStarved
        eval_time: 16m
        exp_alerts:
          - exp_labels: {shard: s, queue: team, severity: warning}
            exp_annotations: {summary: "team lacks 4 GPUs of its quota. See: apportion audit"}
          - exp_labels: {shard: s, queue: org, severity: warning}
            exp_annotations: {summary: "org lacks 2 GPUs of its quota. See: apportion audit"}
      - {alertname: QueueStarved, eval_time: 31m}

  - name: idle GPUs despite a burst, but not a pause, a share of a GPU or jobs that have ended
    interval: 1m
    input_series:
      - {series: 'queue_gpu_usage{queue="forgotten"}', values: 0.03x19 1 0.03x40}
      - {series: 'queue_measured_gpus{queue="forgotten"}', values: 8x39 stale}
      - {series: 'queue_gpu_usage{queue="pausing"}', values: 0.9x9 0x24 0.9x25}
      - {series: 'queue_measured_gpus{queue="pausing"}', values: 8x60}
      - {series: 'queue_gpu_usage{queue="share"}', values: 0x60}
      - {series: 'queue_measured_gpus{queue="share"}', values: 0.25x60}
    alert_rule_test:
      - {alertname: GpusIdle, eval_time: 29m}
      - alertname: GpusIdle
        eval_time: 34m
        exp_alerts:
          - exp_labels: {queue: forgotten, severity: info}
            exp_annotations: {summary: "forgotten holds 8 GPUs at under 10% usage. See: apportion audit"}
      - {alertname: GpusIdle, eval_time: 41m}

  - name: a storm, but not one large reclaim, a drain, a reservation, a trickle, or a small part of the work
    interval: 1m
    input_series:
      - {series: 'shard_evictions_total{shard="storm", rule="reclaim"}', values: 0+6x20 120x10}
      - {series: 'shard_evictions_total{shard="storm", rule="preempt"}', values: 0+4x20 80x10}
      - {series: 'shard_placements_total{shard="storm"}', values: 0+12x30}
      - {series: 'shard_evictions_total{shard="once", rule="reclaim"}', values: 0 0 900x28}
      - {series: 'shard_placements_total{shard="once"}', values: 0x30}
      - {series: 'shard_evictions_total{shard="drained", rule="drain"}', values: 0+50x30}
      - {series: 'shard_evictions_total{shard="drained", rule="reservation"}', values: 0+50x30}
      - {series: 'shard_placements_total{shard="drained"}', values: 0+50x30}
      - {series: 'shard_evictions_total{shard="trickle", rule="reclaim"}', values: 0+2x30}
      - {series: 'shard_placements_total{shard="trickle"}', values: 0+2x30}
      - {series: 'shard_evictions_total{shard="busy", rule="reclaim"}', values: 0+50x30}
      - {series: 'shard_placements_total{shard="busy"}', values: 0+1000x30}
    alert_rule_test:
      - {alertname: EvictionStorm, eval_time: 6m}
      - alertname: EvictionStorm
        eval_time: 16m
        exp_alerts:
          - exp_labels: {shard: storm, severity: warning}
            exp_annotations:
              summary: "storm evicts 50 replicas in 5 minutes, over half of what it places. See: apportion events"
      - {alertname: EvictionStorm, eval_time: 26m}

  - name: lost nodes are counted once, and silent ones get time to return
    interval: 1m
    input_series:
      - {series: 'shard_nodes{shard="s", state="lost", instance="old"}', values: 0 0 2 2 stale}
      - {series: 'shard_nodes{shard="s", state="lost", instance="new"}', values: _ _ _ 2 2 0x10}
      - {series: 'shard_nodes{shard="s", state="silent"}', values: 2 2 0x13}
      - {series: 'shard_nodes{shard="s", state="cordoned"}', values: 5x15}
      - {series: 'shard_nodes{shard="cut-off", state="silent"}', values: 30x15}
    alert_rule_test:
      - {alertname: NodesLost, eval_time: 1m}
      - alertname: NodesLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {shard: s, severity: warning}
            exp_annotations: {summary: "s has lost 2 of its nodes. See: apportion get nodes"}
      - {alertname: NodesLost, eval_time: 6m}
      - {alertname: NodesSilent, eval_time: 9m}
      - alertname: NodesSilent
        eval_time: 11m
        exp_alerts:
          - exp_labels: {shard: cut-off, severity: warning}
            exp_annotations: {summary: "cut-off does not hear from 30 of its nodes. See: apportion get nodes"}

  - name: a failover is quiet; a standby that never leads, a process that is gone and a dead collector are not
    interval: 1m
    input_series:
      - {series: 'up{job="collector"}', values: 1x19 0x5}
      - {series: 'apportion_leader{service="ledger", instance="old"}', values: 1 1 stale}
      - {series: 'apportion_leader{service="ledger", instance="new"}', values: _x3 1x11 stale}
      - {series: 'shard_gpus{shard="s"}', values: 8x14 stale}
      - {series: 'apportion_leader{service="registry"}', values: 1x14 stale}
      - {series: 'apportion_leader{service="placement", shard="s", instance="a"}', values: 1x6 stale}
      - {series: 'apportion_leader{service="placement", shard="s", instance="b"}', values: 0x14 stale}
      - {series: 'apportion_leader{service="preemption", shard="s"}', values: 1x6 stale}
      - {series: 'apportion_leader{service="preemption", shard="other"}', values: 1x14 stale}
    alert_rule_test:
      - {alertname: NoLeader, eval_time: 2m}
      - {alertname: NoLeader, eval_time: 3m}
      - {alertname: NoLeader, eval_time: 6m}
      - alertname: NoLeader
        eval_time: 9m
        exp_alerts:
          - exp_labels: {service: placement, shard: s, severity: critical}
            exp_annotations: {summary: placement has no leader for s. See its log.}
          - exp_labels: {service: preemption, shard: s, severity: critical}
            exp_annotations: {summary: preemption has no leader for s. See its log.}
      - alertname: NoLeader
        eval_time: 17m
        exp_alerts:
          - exp_labels: {service: ledger, severity: critical}
            exp_annotations: {summary: ledger has no leader. See its log.}
          - exp_labels: {service: registry, severity: critical}
            exp_annotations: {summary: registry has no leader. See its log.}
      - {alertname: CollectorDown, eval_time: 19m}
      - {alertname: NoLeader, eval_time: 22m}
      - alertname: CollectorDown
        eval_time: 22m
        exp_alerts:
          - exp_labels: {job: collector, severity: critical}
            exp_annotations: {summary: "The collector does not answer, so no other alert can fire."}
