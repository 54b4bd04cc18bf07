# A group is one coordinator and its workers, and serves each call as a whole.
# Complete settings for three kinds of cluster are in examples/.

# -- The groups --

# Number of groups. Not used with autoscaling.
replicas: 1
# cpu or cuda.
backend: cpu
# Workers in each pod. With cuda, each pod asks for this many GPUs.
workers: 2
gpuResource: nvidia.com/gpu

image:
  # No image is published: build deploy/Dockerfile and push it to a registry of yours.
  repository: ringfold
  # By default the version and the variant: 0.1.0-cpu, 0.1.0-cuda or 0.1.0-cuda-rdma.
  tag: ""
  # sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Flags of `ringfold serve`, in camel case: threads, memoryLimit, kernel, hardware, maxWaiting,
# stallTimeout, heartbeatTimeout, progressTimeout, contextTtl, slowStep, logLevel and logFormat.
# threads is for the backend cpu, and kernel for cuda. memoryLimit is written as in 8GiB, not 8Gi.
server:
  logFormat: json

# Of each pod. CPU workers share out the CPU limit, and 80% of the memory limit.
resources:
  requests:
    cpu: 2
    memory: 8Gi
  limits:
    cpu: 2
    memory: 8Gi
# The most that /dev/shm may hold. What it holds counts against the memory limit. Where GPUs cannot
# reach each other directly, NCCL needs 1029 MiB of it for 8 of them, and over 4 GiB for 16.
sharedMemory: 8Gi

# Groups that span nodes. They need the LeaderWorkerSet controller.
multiNode:
  # Pods in each group. Above 1, the chart makes a LeaderWorkerSet in place of a Deployment.
  pods: 1
  # Several pods of one GPU each are refused without this, since pods do not share NVLink, even on
  # one node. It is for nodes that have one GPU.
  allowOneGpuPods: false
  # For NCCL's sockets. By default, the interface on which the group joins.
  interface: ""
  # Of the LeaderWorkerSet, such as the queue of a gang scheduler.
  labels: {}
  annotations: {}
  # A node label. Each group then has one value of it, such as a rack, to itself.
  exclusiveTopology: ""
  # A Secret whose key `secret` has at least 16 characters. By default the chart makes one. Groups
  # of any size also know each other by it, for drain.handOver.
  existingSecret: ""

rdma:
  enabled: false
  # What your RDMA device plugin offers, such as {rdma/hca_shared_devices_a: 1}.
  resources: {}
  # RDMA pins memory. Either the nodes' container runtime has no memlock limit, or you set this,
  # which runs the pods as root with IPC_LOCK and so needs the privileged Pod Security level.
  runAsRoot: false

# -- Access --

auth:
  # Calls need a bearer token.
  enabled: true
  # A Secret whose key `tokens` has one token to a line. By default the chart makes one.
  existingSecret: ""
  # A Secret whose key `tokens` has those that also see and cancel every caller's calls.
  operatorSecret: ""

tls:
  enabled: true
  # Clients need a certificate signed by the server Secret's ca.crt.
  mutual: false
  # A Secret with tls.crt, tls.key and ca.crt. By default the chart makes an authority of its own.
  existingSecret: ""
  # With existingSecret: a name in that certificate, if it lacks the Service's.
  serverName: ""
  # With existingSecret and mutual: a Secret with the tls.crt and tls.key for `helm test`.
  existingClientSecret: ""
  # For certificates that the chart makes: names and addresses besides the Services' and localhost.
  extraNames: []
  extraAddresses: []
  validityDays: 3650

service:
  type: ClusterIP
  port: 7465
  annotations: {}
# The address that the pods listen on. An IPv6 cluster needs "::".
listenHost: 0.0.0.0
clusterDomain: cluster.local

# For clients inside the cluster, which can reach the pods' own addresses. Workers then take tensors
# straight from them, each at `port` plus its index in the pod, and a context's calls go to its pod.
direct:
  enabled: false
  port: 7470

# Pods of groups that span nodes reach each other on every port. Others get what is listed here,
# as NetworkPolicy peers. An empty list admits nobody.
networkPolicy:
  enabled: true
  # Who may call. By default, this namespace.
  clients:
    - podSelector: {}
  # Who may read the metrics. By default, any namespace.
  scrapers:
    - namespaceSelector: {}

# -- Availability --

drain:
  # A stopping pod serves on for this long, while the Services drop it.
  delaySeconds: 5
  # It then has this long to hand over its contexts, and to finish its running calls.
  timeoutSeconds: 25
  # Its contexts move to another ready group. They are lost if none takes them in time.
  handOver: true

# Counted in groups. A surge needs room for one more group.
rollout:
  maxSurge: 1
  # auto is 0 for groups of one pod. For larger ones it is 1, since 0 needs LeaderWorkerSet 0.9.
  maxUnavailable: auto

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # As in a HorizontalPodAutoscaler. The default needs an adapter for the custom metrics API.
  metrics:
    - type: Pods
      pods:
        metric:
          name: ringfold_requests_running
        target:
          type: AverageValue
          averageValue: "4"
  behavior: {}

probes:
  startup:
    periodSeconds: 2
    timeoutSeconds: 2
    failureThreshold: 150
  readiness:
    periodSeconds: 2
    timeoutSeconds: 2
    failureThreshold: 2
  liveness:
    periodSeconds: 10
    timeoutSeconds: 5
    failureThreshold: 6

# -- Monitoring --

# ConfigMaps, for the sidecar of Grafana's chart. One release's dashboards show every release.
dashboards:
  enabled: true
  labels:
    grafana_dashboard: "1"
  annotations: {}

# These two need the Prometheus Operator. Give them the labels that your Prometheus selects.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s

prometheusRule:
  enabled: false
  labels: {}
  # Where you serve docs/runbook.md. Each alert then links to its entry.
  runbookUrl: ""
  alerts:
    RingfoldUnavailable: {enabled: true, severity: critical, for: 5m}
    RingfoldGroupNotReady: {enabled: true, severity: warning, for: 10m}
    # Restarts in 15 minutes.
    RingfoldRestartLoop: {enabled: true, severity: warning, for: 1m, threshold: 3}
    # The share of calls that fail on the server's side.
    RingfoldErrors: {enabled: true, severity: critical, for: 5m, threshold: 0.05}
    # Waiting calls.
    RingfoldQueueGrowing: {enabled: true, severity: warning, for: 10m, threshold: 8}
    # A rank's compute time over its group's median.
    RingfoldStraggler: {enabled: true, severity: warning, for: 15m, threshold: 1.3}
    RingfoldContextsLost: {enabled: true, severity: warning, for: 1m}
    RingfoldVendorKernelDisabled: {enabled: true, severity: warning, for: 5m}

# -- Passed on to the pods as they are --

extraEnv: []
extraVolumes: []
extraVolumeMounts: []
# For `ringfold serve`, and for `ringfold worker` in a group's other pods.
extraArgs: []
extraWorkerArgs: []
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
runtimeClassName: ""
# By itself it gives no gang scheduling: see docs/deployment.md.
schedulerName: ""
# Ringfold does not call the Kubernetes API, and no token is mounted.
serviceAccountName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# The stem of every object's name. By default it comes from the release's.
fullnameOverride: ""
