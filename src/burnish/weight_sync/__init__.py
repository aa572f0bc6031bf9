"""Weight sync: every way in which the learner's new weights reach a sampler.

The loop always calls `sampler.load(learner.weights(), version)`. In a single process the built-in
sampler shares the learner's parameters, so nothing is copied. With workers, `protocol.py` passes
the call on to one `WeightTransfer`:

    colocated.py           the built-in sampler, inside the learner's ranks
    dedicated.py           the built-in sampler, in workers with their own devices
    vllm_sglang.py         vLLM or SGLang, through files on shared storage
    vllm_sglang_direct.py  vLLM or SGLang, by a broadcast from rank 0

Each of those files holds both the driver's side of the transfer and the workers' side.
"""
