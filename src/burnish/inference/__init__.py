"""Generation: the built-in sampler, clients for vLLM and SGLang, and a pool of sampler replicas.

A sampler turns prompts into trajectories. `builtin_sampler` is the entry point in one process, and
`pool` is the entry point when the samplers run in other processes.
"""
