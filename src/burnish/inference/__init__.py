"""Generation: the built-in engine, clients for vLLM and SGLang, and a pool of sampler replicas.

A sampler has one call, `await sampler.generate(request)`. `builtin_sampler` implements it for a
single process, and `pool` for engines that run in other processes. Start reading the built-in
engine in `engine`.
"""
