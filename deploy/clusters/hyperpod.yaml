# Four ml.p5en.48xlarge of a SageMaker HyperPod cluster that EKS orchestrates.
# Status: accepted by a Kubernetes API server; not run on HyperPod.
format: 1
kind: kubernetes
name: burnish
image: burnish:cuda-efa

nodes: {count: 4, gpus: 8, efa: 16, cpus: 176, memory: 1800Gi, shared_memory: 256Gi}
storage: {path: /fsx, claim: fsx-claim}

env:
  FI_EFA_USE_DEVICE_RDMA: 1

download:
  models: [Qwen/Qwen3-8B]
  datasets: [BytedTsinghua-SIA/DAPO-Math-17k]

kubernetes:
  node_selector:
    node.kubernetes.io/instance-type: ml.p5en.48xlarge
    sagemaker.amazonaws.com/node-health-status: Schedulable
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
