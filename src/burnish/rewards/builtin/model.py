"""The `reward_model` reward, which scores responses with a Hugging Face sequence classifier."""

from typing import Any, ClassVar

from pydantic import PrivateAttr

from burnish.chat.chat_format import ChatFormat
from burnish.config.fields import Text
from burnish.errors import UserError, first_line
from burnish.rewards.builtin import BuiltinReward
from burnish.types import Message, RewardInput


class RewardModel(BuiltinReward):
    """The `reward_model` reward: the model's single logit, or the probability of `label`."""

    in_process: ClassVar[bool] = True

    model: Text
    revision: Text | None = None
    label: Text | None = None
    """The class whose probability is the reward, if the model has several."""
    device: Text = "cpu"
    trust_remote_code: bool = False

    _chat: ChatFormat = PrivateAttr()
    _module: Any = PrivateAttr()

    def model_post_init(self, _: Any) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        options: dict[str, Any] = {
            "revision": self.revision,
            "trust_remote_code": self.trust_remote_code,
        }
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.model, **options)
            self._chat = ChatFormat(tokenizer, None, None, {}, offline=True)
            module, report = AutoModelForSequenceClassification.from_pretrained(
                self.model,
                dtype="float32" if self.device == "cpu" else "auto",
                use_safetensors=True,
                output_loading_info=True,
                **options,
            )
            self._module = module.to(self.device).eval()
        except Exception as error:  # The hub, safetensors and torch raise unrelated types.
            raise UserError(f"`reward`: cannot load {self.model}: {first_line(error)}") from error
        if missing := report["missing_keys"]:  # Uninitialized weights give random rewards.
            raise UserError(
                f"`reward`: {self.model} is not a reward model. It lacks `{min(missing)}`."
            )
        labels = list(module.config.id2label.values())
        if self.label not in (labels if len(labels) > 1 else [None]):
            choices = ", ".join(labels) if len(labels) > 1 else "null, since it has one output"
            raise UserError(f"`reward`: for {self.model}, set the option `label` to: {choices}.")

    def __call__(self, reward_input: RewardInput, conversation: list[Message]) -> float:
        import torch

        tokenizer, module = self._chat.tokenizer, self._module
        # Keep only the role and the content. The content already includes any tool calls, and the
        # policy's hidden reasoning is not graded.
        response = [Message(role=turn["role"], content=turn["content"]) for turn in conversation]
        found = self._chat.encode_for_classifier(reward_input.task, response).items()
        inputs = {name: torch.tensor([values], device=module.device) for name, values in found}
        context = getattr(module.config, "max_position_embeddings", None) or float("inf")
        length, limit = inputs["input_ids"].shape[1], min(context, tokenizer.model_max_length)
        if length > limit:
            raise ValueError(f"the text has {length} tokens, and the reward model reads {limit}")
        with torch.no_grad():
            logits = module(**inputs).logits[0].float()
        if self.label is None:
            return logits.item()
        return logits.softmax(0)[list(module.config.id2label.values()).index(self.label)].item()
