# A name on the Hugging Face hub, or a directory under /models (see modelCache).
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
# What clients call it. Default: `model`.
servedModelName: ""
# Further flags of `kvferry serve` for the head and the gateways, such as ["--max-model-len=32768"].
engineArgs: []

# Build deploy/Dockerfile, and push it to a registry of yours.
image:
  repository: kvferry
  tag: "" # Default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# The release of Ray in the image. Without it, KubeRay never restarts an autoscaler container that has exited.
rayVersion: 2.61.0

# Named groups of worker pods. `prefill` and `decode` count the devices of one pod that go to each role; a pod asks
# for that many GPUs. Pods beyond `replicas`, up to `maxReplicas`, are added by the autoscaler. Each group also takes
# resources, nodeSelector, tolerations, affinity, and diskVolume (a volume source for the disk tier).
groups: {}

# The only group if `groups` is empty. Both roles share a pod, since CUDA IPC does not reach between pods.
defaultGroup:
  replicas: 1
  prefill: 1
  decode: 1
  resources: # The host tier counts as the pod's memory.
    requests: {cpu: 8, memory: 96Gi}
    limits: {memory: 96Gi}

# Devices to a worker.
tensorParallel:
  prefill: 1
  decode: 1

gpu:
  enabled: true
  resource: nvidia.com/gpu
  runtimeClassName: ""

# /dev/shm of a worker pod, for NCCL, UCX and Ray.
sharedMemory: 8Gi

rdma:
  resources: {} # For each worker pod, as its device plugin names them: {rdma/hca: 1}
  networks: "" # Multus networks to attach
  ucxNetDevices: "" # UCX_NET_DEVICES
  ucxTls: "" # UCX_TLS

# A volume source that every pod mounts at /models, such as {persistentVolumeClaim: {claimName: models}}.
# Default: each pod downloads into an emptyDir.
modelCache: {}

# Either goal, in milliseconds at p90, turns the autoscaler on.
planner:
  firstTokenMs: null
  perTokenMs: null
  intervalSeconds: 10
  scaleDownSeconds: 300
  idlePodSeconds: 60 # Until Ray's autoscaler removes a pod without workers

# Ray's head, with the supervisor. It also takes nodeSelector, tolerations and affinity, as do gateway and redis.
head:
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 4Gi}

gateway:
  replicas: 2
  processes: 2 # In each pod
  args: [] # Further flags about the API, such as ["--requests-per-minute=600"]
  drainSeconds: 120 # For running requests, when a gateway or the head is stopped
  startupSeconds: 3600 # For the workers to get their nodes and load the model
  tlsSecret: "" # A kubernetes.io/tls Secret, for both ports
  tenantsSecret: "" # A Secret with keys.toml
  otlpTracesEndpoint: ""
  service:
    type: ClusterIP
    httpPort: 8000
    grpcPort: 8001
    annotations: {}
  resources:
    requests: {cpu: 2, memory: 2Gi}
    limits: {memory: 8Gi}

# The gateways' receipts. With ReadWriteOnce, all gateway pods are kept on one node.
ledger:
  existingClaim: ""
  accessMode: ReadWriteOnce
  storageClass: ""
  size: 20Gi
  site: "" # The text of a --site file: cooling, water and tariff

# Stored conversations and responses get a quarter of `size` or half of the memory limit, whichever is less.
redis:
  bundled: true # Otherwise give secrets.redisUrl
  image: redis:8.2-alpine
  storageClass: ""
  size: 8Gi
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 8Gi}
  cacheResources: # Of a second Redis without a volume, for the prefix index and receipts
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 4Gi}

# The chart makes one Secret, with random values for ray-token, cluster-secret, redis-password and admin-key.
secrets:
  existing: "" # A Secret of yours with those keys, and any of api-keys, hf-token, redis-url and storage-url
  apiKeys: []
  hfToken: ""
  redisUrl: ""
  storageUrl: "" # A separate Redis for stored conversations and responses. Default: redisUrl

networkPolicy:
  enabled: true
  clients: [] # NetworkPolicy peers that may call the gateways. Default: anyone

disruptionBudgets:
  enabled: true
  protectHead: false # true: a node with the head cannot be drained, since that would restart every worker

monitoring:
  serviceMonitor: false
  alerts: false # A PrometheusRule
  labels: {} # By which your Prometheus selects those two
  tlsConfig: {} # Of the ServiceMonitor, with gateway.tlsSecret
  dashboards: false # A ConfigMap for Grafana's sidecar
  dashboardLabels: {grafana_dashboard: "1"}

logFormat: json
# For the head, the workers and the gateways.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
