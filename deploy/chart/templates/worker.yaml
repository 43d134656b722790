{{- $name := include "tailrace.name" . }}
{{- $gpfdist := .Values.gpfdist }}
{{- $connections := .Values.connections }}
{{- $connectionsSecret := $connections.existingSecret | default (empty $connections.entries | ternary "" (print $name "-connections")) }}
{{- $secrets := merge (dict "connections" $connectionsSecret "gpfdist" $gpfdist.tlsSecret) (include "tailrace.serverSecrets" . | fromJson) }}
{{- range $connections.fileSecrets }}{{ $_ := set $secrets (print "secrets/" .) . }}{{ end }}
{{- $annotations := include "tailrace.serverAnnotations" . | fromJson }}
{{- $_ := set $annotations "checksum/connections" (toJson $connections.entries | sha256sum) }}
{{- /* A cloud's admission webhook reads these annotations only at pod creation, so a change must restart the pods. */}}
{{- $_ := set $annotations "checksum/service-account" (toJson .Values.serviceAccount.annotations | sha256sum) }}
{{- if eq $gpfdist.expose "service" }}
{{- $_ := set $annotations "checksum/addresses" (pick $gpfdist.service "type" "firstNodePort" "hosts" | toJson | sha256sum) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "tailrace.metadata" (list . "worker" "worker") | nindent 2 }}
spec:
  {{- if not .Values.worker.autoscaling.enabled }}
  replicas: {{ int .Values.worker.replicas }}
  {{- end }}
  {{- include "tailrace.statefulSetSpec" (list . "worker" $annotations) | nindent 2 }}
      # Only workers open connections, so coordinators and etcd do not get this identity.
      serviceAccountName: {{ include "tailrace.serviceAccountName" . | quote }}
      terminationGracePeriodSeconds: {{ add .Values.worker.drainSeconds 30 }}
      containers:
        - {{- include "tailrace.container" (list . "worker") | nindent 10 }}
          {{- if eq $gpfdist.expose "service" }}
          # The pods share one template, so each looks its address up by its name.
          command: [sh, -ec, '. "/etc/tailrace/addresses/$POD_NAME"; exec tailrace "$@"', tailrace]
          {{- else }}
          command: [tailrace]
          {{- end }}
          args:
            - worker
            {{- include "tailrace.serverArgs" . | nindent 12 }}
            - --name=$(POD_NAME)
            - --advertise=$(POD_NAME).{{ include "tailrace.domain" (list . "worker") }}:7420
            - --slots={{ int .Values.worker.slots }}
            - --drain-timeout={{ int64 .Values.worker.drainSeconds }}s
            {{- if $connectionsSecret }}
            - --connections=/etc/tailrace/connections/connections.yaml
            {{- end }}
            {{- if or $gpfdist.tlsSecret $gpfdist.plaintext }}
            - --gpfdist-listen=0.0.0.0:{{ int $gpfdist.port }}
            {{- end }}
            {{- if eq $gpfdist.expose "hostPort" }}
            - --gpfdist-advertise=$(HOST_IP)
            {{- else if eq $gpfdist.expose "pod" }}
            - --gpfdist-advertise=$(POD_IP)
            {{- end }}
            {{- if $gpfdist.tlsSecret }}
            - --gpfdist-cert=/etc/tailrace/gpfdist/tls.crt
            - --gpfdist-key=/etc/tailrace/gpfdist/tls.key
            - --gpfdist-client-ca=/etc/tailrace/gpfdist/ca.crt
            {{- else if $gpfdist.plaintext }}
            - --gpfdist-no-tls
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            # The JDBC bridge is compiled into the cache.
            - {name: XDG_CACHE_HOME, value: /tmp}
            # A capture spills large transactions here.
            - {name: TMPDIR, value: /tmp}
            {{- include "tailrace.serverEnv" . | nindent 12 }}
            {{- with .Values.worker.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- with $connections.envSecrets }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 7420}
            - name: gpfdist
              containerPort: {{ int $gpfdist.port }}
              {{- if eq $gpfdist.expose "hostPort" }}
              hostPort: {{ int $gpfdist.port }}
              {{- end }}
          {{- include "tailrace.serverProbes" . | nindent 10 }}
          volumeMounts:
            {{- include "tailrace.secretMounts" $secrets | trim | nindent 12 }}
            {{- if eq $gpfdist.expose "service" }}
            - {name: addresses, mountPath: /etc/tailrace/addresses, readOnly: true}
            {{- end }}
            - {name: tmp, mountPath: /tmp}
            {{- with .Values.worker.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        {{- include "tailrace.secretVolumes" $secrets | trim | nindent 8 }}
        {{- if eq $gpfdist.expose "service" }}
        - {name: addresses, configMap: {name: {{ $name }}-addresses}}
        {{- end }}
        - {{ merge (dict "name" "tmp") (.Values.worker.tmpVolume | default (dict "emptyDir" dict)) | toJson }}
        {{- with .Values.worker.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- with .Values.worker.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "tailrace.metadata" (list $ "worker" "worker") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $name }}-worker}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics: {{- toYaml .metrics | nindent 4 }}
  behavior:
    scaleDown:
      # One at a time, so that a leaving worker has others to hand its snapshots to.
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
{{- end }}
