"""The learner: scores trajectories with a model, computes gradients and updates the weights.

- `torch_learner`: `TorchLearner.update`, one optimizer step. Start reading here.
- `scorer`: runs trajectories through a model in micro-batches, and retries after OOM.
- `batching`: splits trajectories into micro-batches and packs each into one row of tokens.
- `forward_backward`: the forward pass, the loss and `loss.backward()` for each micro-batch.
- `optimizer`: gradient clipping, and the AdamW or SGD step.
- `checkpoint`: saves, restores and exports weights and optimizer state.
- `sharded_model`: loads a model onto one device, or shards it across ranks.
- `backend`: the interface behind `train.backend`, and its default, FSDP2.
"""
