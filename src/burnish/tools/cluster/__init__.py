"""`burnish cluster`: starts Ray on Kubernetes or Slurm from one YAML file, and submits jobs."""
