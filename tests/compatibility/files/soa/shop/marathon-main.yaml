api:
  instances: 2
  deploy_group: live
  healthcheck_mode: http
  deploy_blacklist: [[region, closed]]
  extra_volumes:
    - {containerPath: /srv, hostPath: /srv, mode: RW}
    - {containerPath: /data, hostPath: /data, mode: RO}
worker:
  cmd: exec ./work
  mem: 64
  deploy_group: live
