# docs/kubernetes.md explains these values. values.schema.json rejects unknown keys.

image:
  # Build the image from deploy/Dockerfile, and push it to a registry that the nodes can pull from.
  repository: tailrace
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
clusterDomain: cluster.local

log:
  level: info
  format: json

connections:
  # The content of connections.yaml. Write each password as ${NAME}, and supply it through envSecrets.
  entries: {}
  # Instead of entries: a Secret with the key connections.yaml.
  existingSecret: ""
  # Secrets whose keys become the workers' environment variables: passwords, or whole URLs as TAILRACE_CONN_<NAME>.
  envSecrets: []
  # Secrets that workers mount as /etc/tailrace/secrets/<Secret>/<key>, for sslrootcert, sslcert and sslkey.
  fileSecrets: []

# The workers' ServiceAccount, for a cloud's workload identity. No pod mounts a token for the Kubernetes API.
serviceAccount:
  create: true
  # Defaults to the name of the workers' StatefulSet or, with `create: false`, to the namespace's default account.
  name: ""
  annotations: {}

token:
  # A Secret with the key `token`. By default the chart generates one and keeps it across upgrades.
  existingSecret: ""

tls:
  # TLS between clients, coordinators and workers.
  enabled: true
  # A Secret with tls.crt, tls.key and ca.crt. By default the chart generates one and keeps it across upgrades.
  existingSecret: ""
  # Additional DNS names and IP addresses of the coordinators, for the generated certificate.
  extraNames: []
  extraIPs: []

# The port from which Greenplum's segments pull rows.
gpfdist:
  # How segments reach a worker. pod: at its pod IP. hostPort: at a port on its node. service: through its own Service.
  expose: pod
  port: 8081
  # A Secret with tls.crt, tls.key and ca.crt. ca.crt is the CA that signed the segments' certificates.
  tlsSecret: ""
  # Allows sending rows unencrypted. If neither plaintext nor tlsSecret is set, loads use COPY.
  plaintext: false
  service:
    # NodePort, LoadBalancer or ClusterIP.
    type: NodePort
    # Worker N uses the node port firstNodePort + N.
    firstNodePort: 30810
    # Each worker's host name for the segments: a pattern with {worker} or {index}, or a list with one host per worker.
    # Defaults to the node's IP address for NodePort, and to the Service's DNS name for ClusterIP.
    hosts: ""
    # Values may use {worker}, {index} and {host}.
    annotations: {}
    loadBalancerSourceRanges: []

coordinator:
  replicas: 2
  lease: 5s
  keepRuns: 10000
  # One Service for all coordinators, for clients that cannot use a list of coordinator addresses.
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  extraEnv: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  # Defaults to a preferred anti-affinity that spreads the replicas over nodes.
  affinity: {}
  priorityClassName: ""
  disruptionBudget: {enabled: true, maxUnavailable: 1}

worker:
  replicas: 2
  slots: 8
  # The drain timeout: how long a terminating worker continues its running tasks.
  drainSeconds: 600
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 6
    # The same format as spec.metrics of a HorizontalPodAutoscaler.
    metrics:
      - type: Resource
        resource:
          name: cpu
          target: {type: Utilization, averageUtilization: 70}
  resources:
    requests: {cpu: "1", memory: 1Gi}
  extraEnv: []
  # The source of the volume at /tmp, where a capture spills large transactions, in the Pod format. For example,
  # {emptyDir: {sizeLimit: 50Gi}}. The default is an emptyDir with no limit.
  tmpVolume: {}
  # Volumes and mounts in the Pod format, for JDBC drivers and for the directories of file:// connections.
  extraVolumes: []
  extraVolumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  disruptionBudget: {enabled: true, maxUnavailable: 1}

etcd:
  # If endpoints is not empty, the chart does not deploy etcd.
  external:
    endpoints: []
    # A Secret with ca.crt. By default the system's CAs are trusted.
    caSecret: ""
    # A Secret with the client's tls.crt and tls.key.
    certificateSecret: ""
    # A Secret with username and password.
    userSecret: ""
    # Allows http:// endpoints.
    plaintext: false
    # The key prefix in etcd. Defaults to /tailrace/<namespace>/<release>.
    prefix: ""
  image:
    repository: registry.k8s.io/etcd
    tag: 3.5.21-0
    pullPolicy: IfNotPresent
  # Cannot be changed after installation.
  replicas: 3
  # A Secret with tls.crt, tls.key and ca.crt, for the members and the coordinators. By default one is generated.
  existingSecret: ""
  persistence:
    # Can be false only with one replica. The run history is then lost when the pod is replaced.
    enabled: true
    size: 8Gi
    storageClass: ""
  resources:
    requests: {cpu: 100m, memory: 512Mi}
  extraEnv: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  disruptionBudget: {enabled: true, maxUnavailable: 1}

# If the platform assigns ids, as OpenShift does, set runAsUser, runAsGroup and fsGroup to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# Restricts ingress traffic. Each list holds NetworkPolicy peers. An empty list allows no peers.
networkPolicy:
  enabled: false
  # Peers that may connect to the coordinators (besides this release's pods), and to the workers for Flight reads.
  clients: []
  # Peers that may connect to the workers' gpfdist port.
  segments: []
  # Peers that may scrape the metrics of coordinators and workers.
  monitoring: []
