"""`burnish doctor`: checks the machine and a config for problems before a run starts."""
