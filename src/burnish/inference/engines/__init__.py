"""vLLM and SGLang, through their HTTP interfaces. Neither is imported to sample."""
