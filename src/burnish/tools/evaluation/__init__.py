"""`burnish eval`: a model's scores on some tasks, with their uncertainty."""
