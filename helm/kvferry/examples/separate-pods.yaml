# One GPU to a pod, so that prefill and decode can run on different nodes. Set `rdma` for your cluster: without it,
# UCX emulates reads of GPU memory over TCP, which is usually slower than computing the prompt again.
groups:
  prefill:
    replicas: 1
    prefill: 1
    resources:
      requests: {cpu: 4, memory: 32Gi}
      limits: {memory: 32Gi}
  decode:
    replicas: 1
    decode: 1
    resources:
      requests: {cpu: 4, memory: 64Gi}
      limits: {memory: 64Gi}
