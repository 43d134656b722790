{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $pods := dict }}
{{- range list "coordinator" "worker" "etcd" }}
{{- $_ := set $pods . (dict "podSelector" (dict "matchLabels" (include "tailrace.selector" (list $ .) | fromYaml))) }}
{{- end }}
{{- /* Maps each component and port to the peers that may connect to it. */}}
{{- $allowedPeers := dict "coordinator" (dict "grpc" (concat (list $pods.coordinator $pods.worker) .clients .monitoring)) }}
{{- $_ := set $allowedPeers "worker" (dict "grpc" (concat .clients .monitoring) "gpfdist" .segments) }}
{{- if not $.Values.etcd.external.endpoints }}
{{- $_ := set $allowedPeers "etcd" (dict "client" (list $pods.coordinator $pods.etcd) "peer" (list $pods.etcd)) }}
{{- end }}
{{- range $component, $ports := $allowedPeers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "tailrace.metadata" (list $ $component $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "tailrace.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $port, $peers := $ports }}
    {{- /* A rule with no peers would allow traffic from all sources. */}}
    {{- if $peers }}
    - ports: [{port: {{ $port }}, protocol: TCP}]
      from: {{- toYaml $peers | nindent 8 }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
