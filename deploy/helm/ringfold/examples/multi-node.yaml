# One group of 32 GPUs on 4 nodes. It needs the LeaderWorkerSet controller.
backend: cuda
workers: 8
multiNode:
  pods: 4

resources:
  requests: {cpu: 32, memory: 128Gi}
  limits: {cpu: 32, memory: 128Gi}

tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# With no spare nodes, the old group must give up its GPUs before the new one can start.
rollout: {maxSurge: 0, maxUnavailable: 1}

# Without RDMA, NCCL crosses nodes by TCP. docs/deployment.md says what the nodes need for this:
# rdma:
#   enabled: true
#   resources: {rdma/hca_shared_devices_a: 1}
