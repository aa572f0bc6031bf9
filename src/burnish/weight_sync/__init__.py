"""Every way in which new weights reach a sampler."""
