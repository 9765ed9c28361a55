# Two namespaces, one for changeover and one for its pods, and all that it is allowed to do.
apiVersion: v1
kind: Namespace
metadata: {name: changeover}
---
apiVersion: v1
kind: Namespace
metadata:
  name: changeover-apps
  # Whoever can deploy an app can create any pod that this level allows. `container.mounts` and
  # `container.privileged` need `privileged`.
  labels: {pod-security.kubernetes.io/enforce: baseline}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: changeover, namespace: changeover}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: changeover, namespace: changeover-apps}
rules:
  - {apiGroups: [""], resources: [pods, persistentvolumeclaims], verbs: [get, create, delete]}
  # The readiness gate, which takes a pod out of its Services.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  # The kubelet's reasons for a pod that is not ready.
  - {apiGroups: [""], resources: [events], verbs: [list, watch]}
  # A quota is room.
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list, watch]}
  # To name the node for a claim that waits for its first consumer, as the scheduler would.
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [patch]}
  # The pods' owner. Kubernetes cannot limit `create` to one name.
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [changeover-pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: changeover, namespace: changeover-apps}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: changeover}
subjects: [{kind: ServiceAccount, name: changeover, namespace: changeover}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: changeover}
rules:
  # A node's room is what every pod on it leaves.
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  # Which nodes can mount a volume.
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get]}
  # Only `changeover drain` needs these two: to cordon, and to evict other people's pods.
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: changeover}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: changeover}
subjects: [{kind: ServiceAccount, name: changeover, namespace: changeover}]
