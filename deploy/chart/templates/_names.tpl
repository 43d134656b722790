{{/* The prefix of every resource name. A StatefulSet name is limited to 52 characters, and "-coordinator" uses 12. */}}
{{- define "tailrace.name" -}}
{{- $name := contains "tailrace" .Release.Name | ternary .Release.Name (print .Release.Name "-tailrace") | replace "." "-" -}}
{{- if gt (len $name) 40 -}}
{{- printf "%s-%s" (trunc 33 $name) (sha256sum $name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{/* Selector labels. Like every template here that takes a list, it takes the root context, then a component name. */}}
{{- define "tailrace.selector" -}}
app.kubernetes.io/name: tailrace
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with index . 1 }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end -}}

{{/* Name, namespace and labels. Takes the root context, a component name and the suffix of the resource name. */}}
{{- define "tailrace.metadata" -}}
{{- $root := first . -}}
name: {{ include "tailrace.name" $root }}{{ with index . 2 }}-{{ . }}{{ end }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "tailrace.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end -}}

{{/* The DNS name of a component's headless Service. Each pod's DNS name is a subdomain of it. */}}
{{- define "tailrace.domain" -}}
{{- $root := first . -}}
{{ include "tailrace.name" $root }}-{{ index . 1 }}.{{ $root.Release.Namespace }}.svc.{{ $root.Values.clusterDomain }}
{{- end -}}

{{/* The comma-separated URLs of all replicas. Takes the root context, a component name, the scheme and the port. */}}
{{- define "tailrace.urls" -}}
{{- $root := first . -}}
{{- $component := index . 1 -}}
{{- range $index := until (int (get $root.Values $component).replicas) -}}
{{ if $index }},{{ end }}{{ index $ 2 }}://{{ include "tailrace.name" $root }}-{{ $component }}-{{ $index }}.{{ include "tailrace.domain" $ }}:{{ index $ 3 }}
{{- end -}}
{{- end -}}

{{- define "tailrace.scheme" -}}
{{ .Values.tls.enabled | ternary "https" "http" }}
{{- end -}}

{{- define "tailrace.coordinators" -}}
{{ include "tailrace.urls" (list . "coordinator" (include "tailrace.scheme" .) 7420) }}
{{- end -}}

{{- define "tailrace.tokenSecret" -}}
{{ .Values.token.existingSecret | default (print (include "tailrace.name" .) "-token") }}
{{- end -}}

{{- define "tailrace.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (print (include "tailrace.name" .) "-tls") }}
{{- end -}}

{{- define "tailrace.etcdSecret" -}}
{{ .Values.etcd.existingSecret | default (print (include "tailrace.name" .) "-etcd-tls") }}
{{- end -}}

{{- define "tailrace.serviceAccountName" -}}
{{- $account := .Values.serviceAccount -}}
{{ $account.name | default ($account.create | ternary (print (include "tailrace.name" .) "-worker") "default") }}
{{- end -}}

{{- define "tailrace.maxWorkerCount" -}}
{{ .Values.worker.autoscaling.enabled | ternary .Values.worker.autoscaling.maxReplicas .Values.worker.replicas | int }}
{{- end -}}
