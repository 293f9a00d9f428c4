# One node with eight GPUs. They are all in one pod, since CUDA IPC, and so NVLink, does not reach between pods.
# The autoscaler switches workers between the two roles.
model: Qwen/Qwen3-8B
groups:
  gpus:
    replicas: 1
    prefill: 2
    decode: 6
    resources:
      requests: {cpu: 48, memory: 512Gi}
      limits: {memory: 512Gi}
    tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
sharedMemory: 16Gi
planner: {firstTokenMs: 1000, perTokenMs: 25}
gateway: {processes: 4}
