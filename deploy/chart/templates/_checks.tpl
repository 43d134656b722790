{{/* Validates the rules that involve several values, for which schema errors would be unclear. */}}
{{- define "tailrace.checks" -}}
{{- $gpfdist := .Values.gpfdist }}
{{- $etcd := .Values.etcd }}
{{- $workerCount := include "tailrace.maxWorkerCount" . | int }}
{{- $isGpfdistEnabled := or $gpfdist.tlsSecret $gpfdist.plaintext }}

{{- if and .Values.connections.entries .Values.connections.existingSecret }}
{{- fail "set connections.entries or connections.existingSecret, not both" }}
{{- end }}

{{- if and .Values.serviceAccount.annotations (not .Values.serviceAccount.create) }}
{{- fail "serviceAccount.annotations needs serviceAccount.create; annotate an existing account with kubectl" }}
{{- end }}

{{- range $component := list "coordinator" "worker" "etcd" }}
{{- $selector := include "tailrace.selector" (list $ $component) | fromYaml }}
{{- range $label, $_ := (get $.Values $component).podLabels }}
{{- if hasKey $selector $label }}
{{- fail (printf "%s.podLabels cannot set %s, which the chart's selectors use" $component $label) }}
{{- end }}
{{- end }}
{{- end }}

{{- if and $gpfdist.tlsSecret $gpfdist.plaintext }}
{{- fail "set gpfdist.tlsSecret or gpfdist.plaintext, not both" }}
{{- end }}
{{- if and (ne $gpfdist.expose "pod") (not $isGpfdistEnabled) }}
{{- fail "gpfdist.expose needs gpfdist.tlsSecret, or gpfdist.plaintext to send rows unencrypted" }}
{{- end }}
{{- if and .Values.networkPolicy.enabled $isGpfdistEnabled (not .Values.networkPolicy.segments) }}
{{- fail "the network policy would shut Greenplum's segments out; list them in networkPolicy.segments" }}
{{- end }}

{{- if eq $gpfdist.expose "service" }}
{{- $hosts := $gpfdist.service.hosts }}
{{- if and (eq $gpfdist.service.type "LoadBalancer") (not $hosts) }}
{{- fail "a worker cannot learn its load balancer's address; set gpfdist.service.hosts" }}
{{- end }}
{{- if and $hosts (kindIs "slice" $hosts) (lt (len $hosts) $workerCount) }}
{{- fail (printf "gpfdist.service.hosts needs a host for each of %d workers" $workerCount) }}
{{- end }}
{{- if and $hosts (kindIs "string" $hosts) (ne $gpfdist.service.type "NodePort") (gt $workerCount 1) (not (contains "{" $hosts)) }}
{{- fail "gpfdist.service.hosts gives every worker one address; use {worker} or {index} in it, or a list" }}
{{- end }}
{{- end }}

{{- with .Values.worker.autoscaling }}
{{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) }}
{{- fail "worker.autoscaling.minReplicas is above maxReplicas" }}
{{- end }}
{{- end }}

{{- range $etcd.external.endpoints }}
{{- if and (hasPrefix "http://" .) (not $etcd.external.plaintext) }}
{{- fail (printf "%s is not encrypted; use https://, or set etcd.external.plaintext" .) }}
{{- end }}
{{- else }}
{{- if and (not $etcd.persistence.enabled) (gt (int $etcd.replicas) 1) }}
{{- fail "an etcd member that loses its data cannot rejoin; set etcd.replicas to 1, or keep etcd.persistence.enabled" }}
{{- end }}
{{- with lookup "apps/v1" "StatefulSet" $.Release.Namespace (print (include "tailrace.name" $) "-etcd") }}
{{- if and .spec.replicas (ne (int .spec.replicas) (int $etcd.replicas)) }}
{{- fail (printf "etcd has %d members and the chart cannot change that; to start it afresh, delete its StatefulSet and volume claims first" (int .spec.replicas)) }}
{{- end }}
{{- end }}
{{- end }}
{{- end -}}
