"""`burnish verl`: the options of `verl.trainer.main_ppo` and of its DAPO recipe, as ours."""
