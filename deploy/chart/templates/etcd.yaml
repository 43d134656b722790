{{- if not .Values.etcd.external.endpoints }}
{{- $name := print (include "tailrace.name" .) "-etcd" }}
{{- $domain := include "tailrace.domain" (list . "etcd") }}
{{- $secrets := dict "etcd" (include "tailrace.etcdSecret" .) }}
{{- $persistence := .Values.etcd.persistence }}
{{- $members := list }}
{{- range $index, $url := include "tailrace.urls" (list . "etcd" "https" 2380) | splitList "," }}
{{- $members = append $members (printf "%s-%d=%s" $name $index $url) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "tailrace.metadata" (list . "etcd" "etcd") | nindent 2 }}
spec:
  replicas: {{ int .Values.etcd.replicas }}
  {{- include "tailrace.statefulSetSpec" (list . "etcd" dict) | nindent 2 }}
      containers:
        - {{- include "tailrace.container" (list . "etcd") | nindent 10 }}
          command: [etcd]
          args:
            - --name=$(POD_NAME)
            - --data-dir=/var/lib/etcd/data
            - --initial-cluster={{ join "," $members }}
            - --initial-cluster-token={{ $domain }}
            - --listen-client-urls=https://0.0.0.0:2379
            - --advertise-client-urls=https://$(POD_NAME).{{ $domain }}:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --initial-advertise-peer-urls=https://$(POD_NAME).{{ $domain }}:2380
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --auto-compaction-mode=periodic
            - --auto-compaction-retention=1h
            {{- range list "" "peer-" }}
            - --{{ . }}client-cert-auth
            - --{{ . }}trusted-ca-file=/etc/tailrace/etcd/ca.crt
            - --{{ . }}cert-file=/etc/tailrace/etcd/tls.crt
            - --{{ . }}key-file=/etc/tailrace/etcd/tls.key
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- with .Values.etcd.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: health, containerPort: 2381}
          {{- /* The liveness probe ignores a lost quorum and a full database, because a restart fixes neither. */}}
          {{- $liveness := dict "port" "health" "path" "/health?serializable=true&exclude=NOSPACE" }}
          {{- include "tailrace.probes" (list $liveness (dict "port" "health" "path" "/health")) | nindent 10 }}
          volumeMounts:
            {{- include "tailrace.secretMounts" $secrets | trim | nindent 12 }}
            - {name: data, mountPath: /var/lib/etcd}
      volumes:
        {{- include "tailrace.secretVolumes" $secrets | trim | nindent 8 }}
  {{- if not $persistence.enabled }}
        - {name: data, emptyDir: {}}
  {{- else }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $persistence.size }}}
  {{- end }}
{{- end }}
