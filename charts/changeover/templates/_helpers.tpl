{{- define "changeover.selector" -}}
app.kubernetes.io/name: changeover
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "changeover.services" -}}
cluster offers sla bounce capacity
{{- end }}

{{/* The Services through which the API server calls the webhook: one for each replica. */}}
{{- define "changeover.webhookServices" -}}
{{- if eq (int .Values.replicas) 1 }}{{ .Release.Name }}
{{- else }}
{{- range $index := until (int .Values.replicas) }}{{ if $index }} {{ end }}{{ $.Release.Name }}-{{ add1 $index }}{{ end }}
{{- end }}
{{- end }}

{{/* The Secret's data. It is made once for each render, since several templates need it. */}}
{{- define "changeover.credentials" -}}
{{- if not (hasKey . "credentials") }}
  {{- $data := (lookup "v1" "Secret" .Release.Namespace .Release.Name).data | default dict }}
  {{- if not (hasKey $data "ca.crt") }}
    {{- /* Named for as many replicas as there can be, so that adding one needs no new certificate. */}}
    {{- $names := list (printf "%s.%s.svc" .Release.Name .Release.Namespace) }}
    {{- range $number := untilStep 1 10 1 }}
      {{- $pod := printf "%s-%d" $.Release.Name $number }}
      {{- $names = append $names (printf "%s.%s.svc" $pod $.Release.Namespace) }}
      {{- $names = append $names (printf "%s.%s-peers.%s.svc" $pod $.Release.Name $.Release.Namespace) }}
    {{- end }}
    {{- $authority := genCA "changeover" 3650 }}
    {{- $certificate := genSignedCert "changeover services" nil $names 3650 $authority }}
    {{- $_ := set $data "ca.crt" (b64enc $authority.Cert) }}
    {{- $_ = set $data "tls.crt" (b64enc $certificate.Cert) }}
    {{- $_ = set $data "tls.key" (b64enc $certificate.Key) }}
    {{- range $name := prepend (splitList " " (include "changeover.services" .)) "admin" }}
      {{- $_ = set $data (printf "%s.token" $name) (b64enc (randAlphaNum 48)) }}
    {{- end }}
  {{- end }}
  {{- $_ := set . "credentials" $data }}
{{- end }}
{{- toYaml .credentials }}
{{- end }}

{{- define "changeover.caBundle" -}}
{{- if .Values.credentials.existingSecret }}
{{- required "credentials.existingSecret needs credentials.caBundle" .Values.credentials.caBundle | b64enc }}
{{- else }}
{{- get (include "changeover.credentials" . | fromYaml) "ca.crt" }}
{{- end }}
{{- end }}

{{- define "changeover.config" -}}
{{- $folder := "/etc/changeover-credentials" }}
{{- $files := dict "certificate_file" (print $folder "/tls.crt") "key_file" (print $folder "/tls.key") }}
{{- $kubernetes := dict
      "namespace" .Values.appsNamespace
      "placeholders" .Values.placeholders
      "autoscaled" .Values.autoscaled
      "eviction_patience" .Values.guard.evictionPatience
      "webhook" (merge (dict "listen" "0.0.0.0:10250") $files)
      "guard" (dict "only" .Values.guardOnly "surge_patience" .Values.guard.surgePatience "namespaces" .Values.guard.namespaces) }}
{{- $config := dict "clusters" (list (dict "driver" "kubernetes" "kubernetes" $kubernetes)) }}
{{- with .Values.postgresql.url }}{{ $_ := set $config "store" . }}{{ end }}
{{- if gt (int .Values.replicas) 1 }}
  {{- $_ := required "more than one replica needs postgresql.url" .Values.postgresql.url }}
  {{- $services := dict }}
  {{- range $offset, $name := splitList " " (include "changeover.services" .) }}
    {{- $port := add 7400 $offset }}
    {{- $replicas := list }}
    {{- range $index := until (int $.Values.replicas) }}
      {{- $address := printf "%s-%d.%s-peers.%s.svc:%d" $.Release.Name (add1 $index) $.Release.Name $.Release.Namespace $port }}
      {{- $replicas = append $replicas (dict "address" $address "listen" (printf "0.0.0.0:%d" $port)) }}
    {{- end }}
    {{- $_ = set $services $name (dict "replicas" $replicas "token_file" (printf "%s/%s.token" $folder $name)) }}
  {{- end }}
  {{- $_ = set $config "services" $services }}
  {{- $_ = set $config "token_file" (print $folder "/admin.token") }}
  {{- $_ = set $config "tls" (merge (dict "ca_file" (print $folder "/ca.crt")) $files) }}
{{- end }}
{{- toYaml (mergeOverwrite $config (deepCopy .Values.config)) }}
{{- end }}
