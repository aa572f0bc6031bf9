"""A `transformers` model, run with our attention, KV cache and log-prob head."""
