{{- $name := include "tailrace.name" . }}
{{- if not .Values.token.existingSecret }}
{{- $existingSecret := lookup "v1" "Secret" .Release.Namespace (include "tailrace.tokenSecret" .) }}
apiVersion: v1
kind: Secret
metadata: {{- include "tailrace.metadata" (list . "" "token") | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $existingSecret | quote }}
{{- end }}

{{- with .Values.connections.entries }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "tailrace.metadata" (list $ "worker" "connections") | nindent 2 }}
data:
  connections.yaml: {{ toPrettyJson . | b64enc | quote }}
{{- end }}

{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
{{- $service := print $name "." .Release.Namespace }}
{{- $names := list (print "*." (include "tailrace.domain" (list . "coordinator"))) $name $service (print $service ".svc") }}
{{- /* The certificate includes the workers' names, because Flight clients connect to workers directly. */}}
{{- $names = append $names (print "*." (include "tailrace.domain" (list . "worker"))) }}
{{- /* localhost is for `kubectl port-forward`. */}}
{{- $names = concat $names (list (print $service ".svc." .Values.clusterDomain) "localhost") .Values.tls.extraNames }}
{{- include "tailrace.certificate" (dict "root" . "prefix" "" "names" $names "ips" (prepend .Values.tls.extraIPs "127.0.0.1")) }}
{{- end }}

{{- /* etcd has a separate CA, so that the workers' certificate cannot authenticate to etcd. */}}
{{- if not (or .Values.etcd.external.endpoints .Values.etcd.existingSecret) }}
{{- $domain := include "tailrace.domain" (list . "etcd") }}
{{- /* etcd accepts a peer if a name in the peer's certificate resolves to its IP. $domain resolves to all members. */}}
{{- $names := list (print "*." $domain) $domain "localhost" }}
{{- include "tailrace.certificate" (dict "root" . "prefix" "etcd-" "names" $names "ips" (list "127.0.0.1")) }}
{{- end }}
