"""`burnish eval`: scores a model on a set of tasks, with confidence intervals."""
