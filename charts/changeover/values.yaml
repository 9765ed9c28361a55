# Build it from examples/kubernetes/Dockerfile, and push it to your registry.
image: changeover
imagePullSecrets: []

# Only guard existing workloads. changeover can then create no pod, and refuses apps of its own.
guardOnly: false
# Where changeover's own apps run. The chart creates it, and leaves it behind when uninstalled.
appsNamespace: changeover-apps
# A Pending pod for each of their tasks that has no room, for a node autoscaler to act on.
placeholders: true
# There is such an autoscaler, so `--wait` does not give up on a lack of room.
autoscaled: false

guard:
  # How long a replacement may find no room before its old pod only passes the gate.
  surgePatience: 5m
  # An eviction that is not repeated for this long is called off.
  evictionPatience: 5m
  # If any are named, pods can be guarded in these namespaces alone, and written to in no other.
  namespaces: []

# Lets `changeover drain` cordon nodes, and evict pods that are not guarded.
drains: true

# More than one needs PostgreSQL.
replicas: 1
postgresql:
  url: ""             # postgresql://USER@HOST/DATABASE, with no password
  passwordSecret: ""  # a Secret that has the key `password`

# Without PostgreSQL, state is kept on a volume. With neither, a restart of the pod forgets budgets,
# freezes, drains and changeover's own apps.
persistence:
  enabled: true
  size: 5Gi
  storageClass: ""

# By default the chart makes its own authority and tokens, and keeps them across upgrades. Tools that
# only render it, such as Argo CD, would make new ones each time, so give those a Secret of your own.
credentials:
  existingSecret: ""  # with tls.crt, tls.key and ca.crt; and for replicas, the tokens too
  caBundle: ""        # its ca.crt

# More of the config file, such as `alerts` or `sla`.
config: {}

# For each container: a lone pod has one, and each of several replicas has five.
resources:
  requests: {cpu: 250m, memory: 768Mi}
nodeSelector: {}
tolerations: []
priorityClassName: ""
