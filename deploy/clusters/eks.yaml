# Four p5en.48xlarge on EKS, with EFA and FSx for Lustre. docs/guides/clusters.md explains each key.
# Status: accepted by a Kubernetes API server; not run on EKS.
format: 1
kind: kubernetes
name: burnish
image: burnish:cuda-efa # built from deploy/Dockerfile, under its name in your registry

nodes:
  count: 4
  gpus: 8
  efa: 16
  cpus: 176 # of 192, and 1,800 of 2,048 GiB: the node's own services need some
  memory: 1800Gi
  shared_memory: 256Gi

storage:
  path: /fsx
  claim: fsx-claim

env:
  FI_EFA_USE_DEVICE_RDMA: 1 # not on instances without GPUDirect RDMA, such as g5

download:
  models: [Qwen/Qwen3-8B]
  datasets: [BytedTsinghua-SIA/DAPO-Math-17k]

kubernetes:
  namespace: default
  node_selector:
    node.kubernetes.io/instance-type: p5en.48xlarge
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # role_arn: the IAM role that the pods take through IRSA, for S3
