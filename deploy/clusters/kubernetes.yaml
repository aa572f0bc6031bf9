# Two nodes of four NVIDIA GPUs on any Kubernetes. `up` makes the volume claim.
# Status: accepted by a Kubernetes API server; no pod has run.
format: 1
kind: kubernetes
image: burnish:cuda

nodes: {count: 2, gpus: 4, cpus: 32, memory: 256Gi}

storage:
  path: /shared
  claim: burnish-storage
  storage_class: nfs-client # any class that can be ReadWriteMany
  size: 500Gi

kubernetes:
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
