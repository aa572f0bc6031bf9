# Four nodes of eight GPUs under Slurm. Submit from a folder that the nodes can see.
# Status: the same script has run on one node with no GPU and no container.
format: 1
kind: slurm
name: burnish
# image: /shared/images/burnish.sqsh   # to run in a container, through `slurm.runtime`

nodes: {count: 4, gpus: 8, cpus: 96}
storage: {path: /shared/burnish}

download:
  models: [Qwen/Qwen3-8B]

slurm:
  options: {time: "24:00:00"} # and any other flags of sbatch, such as partition or account
  setup: source /shared/burnish/venv/bin/activate
