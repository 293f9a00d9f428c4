# GLM-5.2 in FP8 on nodes of eight H200s, one worker to a node: three nodes, and up to six under load.
# It needs a ReadWriteMany claim named `models` of 1 TB, RDMA, and the Prometheus Operator.
model: zai-org/GLM-5.2-FP8
servedModelName: glm-5.2
engineArgs: [--enable-expert-parallel, --max-model-len=202752, --worker-timeout=120]
tensorParallel: {prefill: 8, decode: 8}
groups:
  prefill:
    replicas: 1
    maxReplicas: 2
    prefill: 8
    resources: &node
      requests: {cpu: 64, memory: 1Ti}
      limits: {memory: 1Ti}
    nodeSelector: &h200 {nvidia.com/gpu.product: NVIDIA-H200}
    tolerations: &gpus [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  decode:
    replicas: 2
    maxReplicas: 4
    decode: 8
    resources: *node
    nodeSelector: *h200
    tolerations: *gpus
sharedMemory: 64Gi
rdma:
  resources: {rdma/hca: 1}
  ucxTls: rc,cuda_copy,cuda_ipc,sm,self
modelCache:
  persistentVolumeClaim: {claimName: models}
planner: {firstTokenMs: 4000, perTokenMs: 50, intervalSeconds: 30, scaleDownSeconds: 1800}
gateway: {replicas: 3, processes: 4, drainSeconds: 600, startupSeconds: 7200}
ledger: {accessMode: ReadWriteMany, size: 100Gi}
disruptionBudgets: {protectHead: true}
monitoring: {serviceMonitor: true, alerts: true, dashboards: true}
