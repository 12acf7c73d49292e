# A whole cluster on one machine, with its dashboards at http://localhost:3000. See docs/deploy.md.
name: apportion

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local} # This driver rotates its logs.

x-ours: &ours
  <<: *confined
  image: apportion
  pull_policy: never # `setup` builds it.
  read_only: true
  tmpfs: [/tmp]

x-environment: &environment
  APPORTION_HEALTH_FILE: /tmp/alive
  OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318
  OTEL_TRACES_SAMPLER: traceidratio
  OTEL_TRACES_SAMPLER_ARG: ${OTEL_TRACES_SAMPLER_ARG:-0.01}
  OTEL_METRIC_EXPORT_INTERVAL: "10000"

x-checking: &checking {interval: 5s, timeout: 5s, retries: 6, start_period: 2m}

x-service: &service
  <<: *ours
  init: true
  environment: *environment
  healthcheck: {<<: *checking, test: [CMD, rm, /tmp/alive]} # A healthy service recreates the file.
  depends_on:
    nats: {condition: service_healthy}

x-with-database: &with-database
  <<: *service
  environment:
    <<: *environment
    APPORTION_KEEP_HISTORY: ${APPORTION_KEEP_HISTORY:-}
    APPORTION_KEEP_SAMPLES: ${APPORTION_KEEP_SAMPLES:-}
    APPORTION_KEEP_EVENTS: ${APPORTION_KEEP_EVENTS:-}
    APPORTION_KEEP_EVENT_COUNT: ${APPORTION_KEEP_EVENT_COUNT:-}
    APPORTION_MOST_JOBS: ${APPORTION_MOST_JOBS:-}
  depends_on:
    nats: {condition: service_healthy}
    postgres: {condition: service_healthy}

x-after-setup: &after-setup
  setup: {condition: service_completed_successfully}

services:
  # Creates any missing secrets, and exits. Every other container mounts only its own.
  setup:
    <<: *ours
    build: {context: ., dockerfile: infra/Dockerfile}
    command: apportion provision /home --nats nats://nats:4222 --admin-nats nats://127.0.0.1:4222 --postgres postgres:5432
    restart: "no"
    network_mode: none
    volumes:
      - admin:/home/admin
      - nats:/home/nats
      - postgres-secret:/home/postgres
      - grafana-secret:/home/grafana
      - ledger:/home/ledger
      - registry:/home/registry
      - placement:/home/placement
      - preemption:/home/preemption
      - agent:/home/agent
      - simulator:/home/simulator
      - demo:/home/demo

  # docker compose run --rm --no-deps cli apportion get nodes
  cli:
    <<: *ours
    profiles: [cli]
    restart: "no"
    network_mode: service:nats # So the addresses that it issues are on loopback, where they work on the host too.
    pid: service:nats # So `credential` can tell NATS to reload.
    volumes: ["admin:/home/apportion", "nats:/home/nats"]
    depends_on:
      nats: {condition: service_healthy}

  # Lets admins issue and revoke credentials from the host, and closes the connections of expired ones.
  credentials:
    <<: *service
    profiles: [credentials]
    command: apportion credential serve
    init: false # It shares the processes of `nats`, as `cli` does.
    network_mode: service:nats
    pid: service:nats
    volumes: ["admin:/home/apportion", "nats:/home/nats"]
    depends_on:
      nats: {condition: service_healthy, restart: true}

  nats:
    <<: *confined
    image: nats:2.10.29-alpine
    user: "10001:10001"
    command: nats-server --config /data/nats.conf
    stop_signal: SIGINT # After SIGTERM it stops as cleanly, but exits with status 1.
    volumes: ["./infra/nats.conf:/data/nats.conf:ro", "nats:/data/nats:nocopy"]
    ports: ["127.0.0.1:4222:4222"]
    healthcheck: {<<: *checking, test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8222/healthz"]}
    depends_on: # An upgrade may change what the roles are allowed, so NATS starts again after a new `setup`.
      setup: {condition: service_completed_successfully, restart: true}

  postgres:
    <<: *confined
    image: postgres:15.14-bookworm
    user: postgres
    environment:
      POSTGRES_USER: apportion
      POSTGRES_PASSWORD_FILE: /secret/password
      POSTGRES_INITDB_ARGS: --encoding=UTF8 --locale=C
    shm_size: 256m
    volumes: ["postgres-secret:/secret:ro,nocopy", "postgres:/var/lib/postgresql/data"]
    healthcheck: {<<: *checking, test: [CMD, pg_isready, --host=127.0.0.1, --username=apportion]}
    depends_on: *after-setup

  ledger: &ledger
    <<: *with-database
    command: apportion service ledger
    volumes: ["ledger:/home/apportion:ro"]

  registry: &registry
    <<: *with-database
    command: apportion service registry
    volumes: ["registry:/home/apportion:ro"]

  placement: &placement
    <<: *service
    command: apportion service placement
    volumes: ["placement:/home/apportion"] # It also keeps the compiled kernels.

  preemption: &preemption
    <<: *service
    command: apportion service preemption
    volumes: ["preemption:/home/apportion"]

  # Its jobs run in this container, as its user, and end with it.
  agent:
    <<: *service
    command: apportion agent --name local --work-dir /home/apportion/work --container-engine none --stop-jobs-on-exit
    volumes: ["agent:/home/apportion"]
    stop_grace_period: 20s
    depends_on: # So it stops before them, and can report how its jobs ended.
      ledger: {condition: service_started}
      registry: {condition: service_started}

  collector:
    <<: *confined
    image: otel/opentelemetry-collector:0.135.0
    command: --config=/etc/otelcol/config.yaml
    volumes: ["./infra/collector.yaml:/etc/otelcol/config.yaml:ro"]
    ports: ["127.0.0.1:4318:4318"]
    # The image has nothing that could make a request, so this checks only the configuration.
    healthcheck: {<<: *checking, interval: 30s, test: [CMD, /otelcol, validate, --config=/etc/otelcol/config.yaml]}

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    command: --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus --storage.tsdb.retention.time=30d
    volumes: ["./infra/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]
    healthcheck: {<<: *checking, test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:9090/-/ready"]}

  traces:
    <<: *confined
    image: grafana/tempo:2.8.2
    command: -config.file=/etc/tempo.yaml
    volumes: ["./infra/tempo.yaml:/etc/tempo.yaml:ro", "traces:/var/tempo"]
    # Later images of Tempo have no BusyBox.
    healthcheck: {<<: *checking, test: [CMD, /busybox/wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:3200/ready"]}

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secret/password
      GF_AUTH_ANONYMOUS_ENABLED: "true" # As a viewer.
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fairness.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true" # It would download them, at whatever version.
    volumes:
      - grafana-secret:/secret:ro,nocopy
      - ./infra/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./infra/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    healthcheck: {<<: *checking, test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:3000/api/health"]}
    depends_on: *after-setup

  ledger-standby: {<<: *ledger, profiles: [standby]}
  registry-standby: {<<: *registry, profiles: [standby]}
  placement-standby: {<<: *placement, profiles: [standby]}
  preemption-standby: {<<: *preemption, profiles: [standby]}

  # docker compose --profile gpu up --scale placement=0
  placement-gpu:
    <<: *placement
    profiles: [gpu]
    image: apportion:gpu
    build: {context: ., dockerfile: infra/Dockerfile, args: {EXTRAS: cuda12}}
    command: apportion service placement --scoring gpu
    deploy: {resources: {reservations: {devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]}}}

  demo-nodes:
    <<: *service
    profiles: [demo]
    command: apportion agent --simulate /etc/demo.yaml --stop-delay 2s
    volumes: ["simulator:/home/apportion:ro", "./infra/examples/demo.yaml:/etc/demo.yaml:ro"]

  demo-load:
    <<: *ours
    profiles: [demo]
    init: true
    command: apportion demo --load
    volumes: ["demo:/home/apportion:ro"]
    depends_on:
      ledger: {condition: service_healthy}

volumes:
  admin:
  agent:
  demo:
  grafana:
  grafana-secret:
  ledger:
  nats:
  placement:
  postgres:
  postgres-secret:
  preemption:
  prometheus:
  registry:
  simulator:
  traces:
