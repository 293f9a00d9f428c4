# A small model without GPUs, in about 3 cores and 10 GiB.
model: HuggingFaceTB/SmolLM2-135M-Instruct
engineArgs: [--prefill-at=remote, --kv-cache-gb=0.5, --host-cache-gb=0.25]
gpu: {enabled: false}
sharedMemory: 512Mi
groups:
  prefill:
    replicas: 1
    prefill: 1
    resources: &worker
      requests: {cpu: 1, memory: 3Gi}
      limits: {cpu: 2, memory: 4Gi}
  decode:
    replicas: 1
    decode: 1
    resources: *worker
head:
  resources:
    requests: {cpu: 250m, memory: 2Gi}
gateway:
  processes: 1
  resources:
    requests: {cpu: 250m, memory: 512Mi}
ledger: {size: 1Gi}
redis:
  size: 1Gi
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  cacheResources:
    requests: {cpu: 100m, memory: 128Mi}
