# Two nodes of eight AMD Instinct GPUs, on Kubernetes with AMD's device plugin.
# Status: accepted by a Kubernetes API server; no pod has run.
format: 1
kind: kubernetes
image: burnish:rocm

nodes: {count: 2, gpus: 8, vendor: amd, cpus: 96, memory: 1024Gi, shared_memory: 128Gi}
storage: {path: /shared, claim: burnish-storage}

kubernetes:
  tolerations:
    - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
