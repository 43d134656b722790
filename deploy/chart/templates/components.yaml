{{- /* The headless Service and the PodDisruptionBudget of each StatefulSet. */}}
{{- $ports := dict "coordinator" (dict "grpc" 7420) "worker" (dict "grpc" 7420) }}
{{- if not .Values.etcd.external.endpoints }}{{ $_ := set $ports "etcd" (dict "client" 2379 "peer" 2380) }}{{ end }}
{{- range $component, $componentPorts := $ports }}
---
apiVersion: v1
kind: Service
metadata: {{- include "tailrace.metadata" (list $ $component $component) | nindent 2 }}
spec:
  clusterIP: None
  # Members must find each other before they are ready.
  publishNotReadyAddresses: true
  selector: {{- include "tailrace.selector" (list $ $component) | nindent 4 }}
  ports:
    {{- range $name, $port := $componentPorts }}
    - {name: {{ $name }}, port: {{ $port }}, targetPort: {{ $name }}, appProtocol: tcp}
    {{- end }}
{{- $budget := (get $.Values $component).disruptionBudget }}
{{- if $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tailrace.metadata" (list $ $component $component) | nindent 2 }}
spec:
  maxUnavailable: {{ $budget.maxUnavailable }}
  selector:
    matchLabels: {{- include "tailrace.selector" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
