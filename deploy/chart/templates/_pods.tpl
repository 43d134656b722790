{{/* The spec fields of all three StatefulSets. Takes the root context, a component name and pod annotations. */}}
{{- define "tailrace.statefulSetSpec" -}}
{{- $root := first . -}}
{{- $component := index . 1 -}}
{{- $values := get $root.Values $component -}}
serviceName: {{ include "tailrace.name" $root }}-{{ $component }}
podManagementPolicy: Parallel
# Ready means that the process answers. This gives it time to join before the next one is replaced.
minReadySeconds: 10
selector:
  matchLabels: {{- include "tailrace.selector" . | nindent 4 }}
template:
  metadata:
    labels:
      {{- include "tailrace.selector" . | nindent 6 }}
      {{- with $values.podLabels }}{{ toYaml . | nindent 6 }}{{ end }}
    {{- with merge (index . 2) $values.podAnnotations }}
    annotations: {{- toYaml . | nindent 6 }}
    {{- end }}
  spec:
    # Workload identity does not need the API token: a cloud's webhook mounts a token for its own audience.
    automountServiceAccountToken: false
    # These would be TAILRACE_* and ETCD_* variables, which the programs take for settings.
    enableServiceLinks: false
    securityContext: {{- toYaml $root.Values.podSecurityContext | nindent 6 }}
    {{- with $root.Values.imagePullSecrets }}
    imagePullSecrets: {{- toYaml . | nindent 6 }}
    {{- end }}
    {{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
    {{- with get $values $key }}
    {{ $key }}: {{- toYaml . | nindent 6 }}
    {{- end }}
    {{- end }}
    {{- if not $values.affinity }}
    affinity:
      podAntiAffinity:
        preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "tailrace.selector" . | nindent 18 }}
    {{- end }}
{{- end -}}

{{/* The fields common to all containers. Takes the root context and a component name. */}}
{{- define "tailrace.container" -}}
{{- $root := first . -}}
{{- $values := get $root.Values (index . 1) -}}
{{- $image := $values.image | default $root.Values.image -}}
name: {{ index . 1 }}
image: {{ printf "%s:%s" $image.repository ($image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{- toYaml ($values.resources | default dict) | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{/* Takes the httpGet action of the startup and liveness probes, then that of the readiness probe. */}}
{{- define "tailrace.probes" -}}
startupProbe: {httpGet: {{ toJson (first .) }}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 150}
livenessProbe: {httpGet: {{ toJson (first .) }}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
readinessProbe: {httpGet: {{ toJson (last .) }}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 3}
{{- end -}}

{{/* Kubernetes gRPC probes do not support TLS, so these use an HTTP GET of the health service. It needs no token. */}}
{{- define "tailrace.serverProbes" -}}
{{- $httpGet := dict "port" "grpc" "path" "/grpc.health.v1.Health/Check" "scheme" (include "tailrace.scheme" . | upper) -}}
{{ include "tailrace.probes" (list $httpGet $httpGet) }}
{{- end -}}

{{/* These are environment variables, not arguments, so that `kubectl exec ... tailrace` connects without options. */}}
{{- define "tailrace.serverEnv" -}}
- {name: TAILRACE_COORDINATOR, value: {{ include "tailrace.coordinators" . | quote }}}
- {name: TAILRACE_TOKEN_FILE, value: /etc/tailrace/token/token}
{{- if .Values.tls.enabled }}
- {name: TAILRACE_TLS_CA, value: /etc/tailrace/tls/ca.crt}
{{- else }}
- {name: TAILRACE_NO_TLS, value: "true"}
{{- end }}
- {name: TAILRACE_LOG, value: {{ .Values.log.level | quote }}}
{{- end -}}

{{- define "tailrace.serverArgs" -}}
- --listen=0.0.0.0:7420
- --log-format={{ .Values.log.format }}
{{- if .Values.tls.enabled }}
- --tls-cert=/etc/tailrace/tls/tls.crt
- --tls-key=/etc/tailrace/tls/tls.key
{{- end }}
{{- end -}}

{{/* Returns a JSON map from subdirectory of /etc/tailrace to Secret name, for both coordinators and workers. */}}
{{- define "tailrace.serverSecrets" -}}
{{- $secrets := dict "token" (include "tailrace.tokenSecret" .) -}}
{{- if .Values.tls.enabled }}{{ $_ := set $secrets "tls" (include "tailrace.tlsSecret" .) }}{{ end -}}
{{ toJson $secrets }}
{{- end -}}

{{/* Returns JSON pod annotations that restart the servers when their certificate is reissued for new names. */}}
{{- define "tailrace.serverAnnotations" -}}
{{ dict "checksum/tls" (toJson .Values.tls | sha256sum) | toJson }}
{{- end -}}

{{/* secretMounts and secretVolumes take a map from /etc/tailrace subdirectory to Secret name, and skip empty names. */}}
{{- define "tailrace.secretMounts" -}}
{{- range $directory, $secret := . }}{{ if $secret }}
- {name: {{ include "tailrace.volumeName" $directory }}, mountPath: /etc/tailrace/{{ $directory }}, readOnly: true}
{{- end }}{{ end }}
{{- end -}}

{{- define "tailrace.secretVolumes" -}}
{{- range $directory, $secret := . }}{{ if $secret }}
- {name: {{ include "tailrace.volumeName" $directory }}, secret: {secretName: {{ quote $secret }}, defaultMode: 288}} # 0440
{{- end }}{{ end }}
{{- end -}}

{{/* Hashes a path that contains a Secret name, which may be too long for a volume name or contain dots. */}}
{{- define "tailrace.volumeName" -}}
{{ contains "/" . | ternary (print "secret-" (sha256sum . | trunc 8)) . }}
{{- end -}}
