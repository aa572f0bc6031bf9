"""`burnish cluster`: from one small file to Ray on Kubernetes or Slurm, and jobs on it."""
