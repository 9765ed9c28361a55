{{- $name := .Release.Name }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" $name "namespace" .Release.Namespace) | toJson }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}}
rules:
  - {apiGroups: [""], resources: [namespaces, nodes, pods, persistentvolumeclaims], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [guard.changeover.dev], resources: [holds], verbs: [list, watch]}
  # To warn if the controllers do not run under these names, by which their rollouts are known.
  - apiGroups: [""]
    resources: [serviceaccounts]
    resourceNames: [replicaset-controller, statefulset-controller]
    verbs: [get]
  {{- if not .Values.guardOnly }}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get]}
  {{- end }}
  {{- if .Values.drains }}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: {{ $subjects }}
---
# What guarding writes. limits.yaml narrows the first rule further than RBAC can.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}-guard}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [patch, delete]}
  - {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
  - {apiGroups: [guard.changeover.dev], resources: [holds], verbs: [get, create, delete]}
{{- range $namespace := .Values.guard.namespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if $namespace }}RoleBinding{{ else }}ClusterRoleBinding{{ end }}
metadata:
  name: {{ $name }}-guard
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-guard}
subjects: {{ $subjects }}
{{- end }}
{{- if not .Values.guardOnly }}
{{- $apps := quote .Values.appsNamespace }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $apps }}
  # Whoever can deploy an app can create any pod that this level allows.
  labels: {pod-security.kubernetes.io/enforce: baseline}
  annotations: {helm.sh/resource-policy: keep}  # Deleting it would delete the apps' pods.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}, namespace: {{ $apps }}}
rules:
  - {apiGroups: [""], resources: [pods, persistentvolumeclaims], verbs: [get, create, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [list, watch]}
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list, watch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [patch]}
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [changeover-pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}, namespace: {{ $apps }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: {{ $subjects }}
{{- end }}
