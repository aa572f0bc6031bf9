"""A `transformers` model, run with our own attention, KV cache and log-prob head.

Start with `network.py`, which wraps a loaded model and runs its forward pass. Around it are:

  loading, weight_files, fp8, multimodal, fingerprint    reading and writing checkpoints
  prefix_tree, attention, tree_attention                 packing sequences for training
  decoder, kv_cache, paged_attention, cached_prefix,     decoding for the built-in sampler
  cuda_graphs
  head, distribution, value_head                         log-probs, entropies and values
  lora, moe_experts, moe_routing                         LoRA and mixtures of experts
  hf_internals, layer_ranges, positions                  what depends on `transformers` internals
  activation_cache, matmul, device                       reuse of rollout activations; hardware
"""
