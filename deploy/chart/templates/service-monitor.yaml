{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "tailrace.metadata" (list . "" "") | nindent 2 }}
  {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "tailrace.selector" (list . "") | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [coordinator, worker]}
  targetLabels: [app.kubernetes.io/component]
  endpoints:
    - port: grpc
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      scheme: {{ include "tailrace.scheme" . }}
      authorization:
        credentials: {name: {{ include "tailrace.tokenSecret" . | quote }}, key: token}
      {{- if .Values.tls.enabled }}
      tlsConfig:
        # All servers share one certificate, and this is a name that it must have.
        serverName: {{ include "tailrace.name" . }}-coordinator-0.{{ include "tailrace.domain" (list . "coordinator") }}
        ca:
          secret: {name: {{ include "tailrace.tlsSecret" . | quote }}, key: ca.crt}
      {{- end }}
{{- end }}
