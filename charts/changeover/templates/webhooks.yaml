{{- /* Only the leading replica listens. So each is asked, and one that does not answer is passed over. */}}
{{- $isAlone := eq (int .Values.replicas) 1 }}
{{- $services := splitList " " (include "changeover.webhookServices" .) }}
{{- range $service := $services }}
apiVersion: v1
kind: Service
metadata: {name: {{ $service }}, namespace: {{ $.Release.Namespace | quote }}}
spec:
  selector:
    {{- include "changeover.selector" $ | nindent 4 }}
    {{- if not $isAlone }}
    statefulset.kubernetes.io/pod-name: {{ $service }}
    {{- end }}
  ports: [{name: webhook, port: 443, targetPort: 10250}]
---
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: {{ .Release.Name }}}
webhooks:
  {{- range $service := $services }}
  - name: guard.{{ $service }}.changeover.dev
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/eviction], operations: [CREATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
    # An eviction does not carry its pod's labels, so only the namespace can select.
    namespaceSelector:
      matchLabels: {changeover/guard: enabled}
      {{- with $.Values.guard.namespaces }}
      matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}]
      {{- end }}
    # Nobody else's deletion ever reaches changeover.
    matchConditions:
      - name: an-eviction-or-a-rollout
        expression: >-
          request.operation == 'CREATE' || request.userInfo.username in [
          'system:serviceaccount:kube-system:replicaset-controller',
          'system:serviceaccount:kube-system:statefulset-controller']
    clientConfig:
      service: {name: {{ $service }}, namespace: {{ $.Release.Namespace | quote }}, path: /guard}
      caBundle: {{ include "changeover.caBundle" $ }}
    failurePolicy: Ignore
    sideEffects: NoneOnDryRun
    admissionReviewVersions: [v1]
    timeoutSeconds: 10
  {{- if not $.Values.guardOnly }}
  - name: evictions.{{ $service }}.changeover.dev
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/eviction], operations: [CREATE]}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote $.Values.appsNamespace }}}
    clientConfig:
      service: {name: {{ $service }}, namespace: {{ $.Release.Namespace | quote }}, path: /evictions}
      caBundle: {{ include "changeover.caBundle" $ }}
    failurePolicy: {{ if $isAlone }}Fail{{ else }}Ignore{{ end }}
    sideEffects: NoneOnDryRun
    admissionReviewVersions: [v1]
    timeoutSeconds: 10
  {{- end }}
  {{- end }}
