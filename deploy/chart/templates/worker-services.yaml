{{- /* The checks run in this file, because the loop below relies on validated values. */}}
{{- include "tailrace.checks" . }}
{{- if eq .Values.gpfdist.expose "service" }}
{{- $service := .Values.gpfdist.service }}
{{- $addresses := dict }}
{{- range $index := until (include "tailrace.maxWorkerCount" . | int) }}
{{- $worker := printf "%s-worker-%d" (include "tailrace.name" $) $index }}
{{- $host := $service.hosts }}
{{- if and $host (kindIs "slice" $host) }}{{ $host = index $host $index }}{{ end }}
{{- $host = $host | default "" | replace "{worker}" $worker | replace "{index}" (toString $index) }}
{{- $isNodePort := eq $service.type "NodePort" }}
{{- $port := $isNodePort | ternary (add $service.firstNodePort $index) (int64 $.Values.gpfdist.port) }}
{{- $defaultHost := $isNodePort | ternary "$HOST_IP" (include "tailrace.domain" (list $ (print "worker-" $index))) }}
{{- $_ := set $addresses $worker (printf "export TAILRACE_GPFDIST_ADVERTISE=\"%s:%d\"\n" ($host | default $defaultHost) $port) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tailrace.metadata" (list $ "gpfdist" (print "worker-" $index)) | nindent 2 }}
  {{- with $service.annotations }}
  annotations:
    {{- range $key, $value := . }}
    {{ quote $key }}: {{ $value | replace "{worker}" $worker | replace "{index}" (toString $index) | replace "{host}" $host | quote }}
    {{- end }}
  {{- end }}
spec:
  type: {{ $service.type }}
  # A draining worker is no longer ready, yet the segments still fetch its rows.
  publishNotReadyAddresses: true
  {{- if or (eq $service.type "LoadBalancer") (and $isNodePort (not $host)) }}
  # Saves the rows a hop, and shows the segments' own addresses to a network policy.
  externalTrafficPolicy: Local
  {{- end }}
  {{- with and (eq $service.type "LoadBalancer") $service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector:
    {{- include "tailrace.selector" (list $ "worker") | nindent 4 }}
    statefulset.kubernetes.io/pod-name: {{ $worker }}
  ports:
    - name: gpfdist
      port: {{ int $.Values.gpfdist.port }}
      targetPort: gpfdist
      {{- if $isNodePort }}
      nodePort: {{ $port }}
      {{- end }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "tailrace.metadata" (list . "gpfdist" "addresses") | nindent 2 }}
data: {{- toYaml $addresses | nindent 2 }}
{{- end }}
