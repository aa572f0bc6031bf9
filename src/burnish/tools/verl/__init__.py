"""`burnish verl`: translates the options of verl's `main_ppo` and DAPO recipe to a config."""
