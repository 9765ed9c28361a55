{{- $name := .Release.Name }}
{{- $namespace := quote .Release.Namespace }}
{{- $isAlone := eq (int .Values.replicas) 1 }}
{{- $hasVolume := and .Values.persistence.enabled (not .Values.postgresql.url) }}
{{- if not .Values.credentials.existingSecret }}
apiVersion: v1
kind: Secret
metadata: {name: {{ $name }}, namespace: {{ $namespace }}}
data:
  {{- include "changeover.credentials" . | nindent 2 }}
---
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ $name }}, namespace: {{ $namespace }}}
data:
  config.yaml: |
    {{- include "changeover.config" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {name: {{ $name }}-peers, namespace: {{ $namespace }}}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "changeover.selector" . | nindent 4 }}
---
{{- if not $isAlone }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: {{ $name }}, namespace: {{ $namespace }}}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "changeover.selector" . | nindent 6 }}
---
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  annotations: {changeover/guard: disabled}
spec:
  replicas: {{ .Values.replicas }}
  ordinals: {start: 1}  # As replicas are numbered.
  podManagementPolicy: Parallel
  serviceName: {{ $name }}-peers
  selector:
    matchLabels:
      {{- include "changeover.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "changeover.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ print (include "changeover.config" .) (include "changeover.caBundle" .) | sha256sum }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false  # They would set CHANGEOVER_PORT and the like.
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "changeover.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10000
        fsGroup: 10000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        {{- $containers := ternary (list "changeover") (splitList " " (include "changeover.services" .)) $isAlone }}
        {{- range $offset, $container := $containers }}
        - name: {{ $container }}
          image: {{ quote $.Values.image }}
          args: {{ ternary (list "up") (list "serve" $container "--replica=$(REPLICA)") $isAlone | toJson }}
          env:
            - {name: CHANGEOVER_CONFIG, value: /etc/changeover/config.yaml}
            - name: REPLICA
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            {{- with $.Values.postgresql.passwordSecret }}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: password}
            {{- end }}
          readinessProbe:
            tcpSocket: {port: {{ ternary 10250 (add 7400 $offset) $isAlone }}}
          resources: {{ toJson $.Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/changeover}
            - {name: config, mountPath: /etc/changeover}
            - {name: credentials, mountPath: /etc/changeover-credentials}
            - {name: tmp, mountPath: /tmp}
        {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: credentials, secret: {secretName: {{ .Values.credentials.existingSecret | default $name | quote }}}}
        - {name: tmp, emptyDir: {}}
        {{- if not $hasVolume }}
        - {name: state, emptyDir: {}}
        {{- end }}
  {{- if $hasVolume }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.persistence.size }}}
  {{- end }}
