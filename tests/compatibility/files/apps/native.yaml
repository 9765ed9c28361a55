# Every default.
name: minimal
command: exec sleep 600
---
# Nearly every key, and each short form.
name: web
instances: 3
command: exec ./serve --port $PORT
image: registry.example.com/web:1.10
container:
  network: bridge
  ports: [{port: 8080}, {port: 8081, protocol: udp}]
  mounts: [{host_path: /etc/ssl, container_path: /ssl, read_only: true}]
  parameters: [ulimit=nofile=4096]
fetch: [{uri: "https://example.com/site.tgz", extract: true}]
marathon_variables: true
env: {BUILD: 1.10, MODE: 010, DEBUG: no, GREETING: grüß dich}
resources: {cpus: 0.25, memory: 128M, disk: 1GiB, ports: 2, port_names: [http, admin]}
health_check: {http: /status, interval: 500ms, timeout: 2, grace_period: 1m30s, max_failures: 5}
kill_grace: 20s
constraints: [[pool, IS, default], [hostname, MAX_PER, 2]]
placement: pack
sla: {percentage: 60%, min_uptime: 2s}
bounce: {max_surge: 50%, progress_deadline: 20m}
drain: {delay: 1s}
dependencies: [minimal]
monitoring: {team: shop}
backoff: {initial: 2s, factor: 3, max: 1m}
lost_after: 10m
---
name: db
instances: 2
args: [postgres, -D, data]
resources: {fixed_ports: [31090]}
health_check: {command: pg_isready}
constraints: [[hostname, IN, "h1,h2"]]
volumes: [{path: data, size: 1GiB}]
---
budget: shop
apps: [web, db]
max_unavailable: 2
