# One group on one node with 8 GPUs. They are in one pod, so NCCL uses NVLink.
backend: cuda
workers: 8

resources:
  requests: {cpu: 32, memory: 128Gi}
  limits: {cpu: 32, memory: 128Gi}

tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# With no spare node, the old pod must give up its GPUs before the new one can start.
rollout: {maxSurge: 0, maxUnavailable: 1}
