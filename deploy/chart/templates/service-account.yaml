{{- if .Values.serviceAccount.create }}
{{- $metadata := include "tailrace.metadata" (list . "worker" "worker") | fromYaml }}
{{- $_ := set $metadata "name" (include "tailrace.serviceAccountName" .) }}
{{- with .Values.serviceAccount.annotations }}{{ $_ := set $metadata "annotations" . }}{{ end }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- toYaml $metadata | nindent 2 }}
automountServiceAccountToken: false
{{- end }}
