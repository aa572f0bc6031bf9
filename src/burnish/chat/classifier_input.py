"""What a reward model reads: the same when it is trained and when it judges."""

from typing import Any

from burnish.chat.templates import apply_template


def classifier_inputs(
    tokenizer: Any, prompt: list[dict[str, Any]], response: list[dict[str, Any]]
) -> dict[str, list[int]]:
    """Through the chat template, or as a pair of texts if there is none."""
    if tokenizer.chat_template:
        text = apply_template(tokenizer, [*prompt, *response])
        return dict(tokenizer(text, add_special_tokens=False, verbose=False))
    pair = ("\n\n".join(message["content"] for message in part) for part in (prompt, response))
    return dict(tokenizer(*pair, verbose=False))
