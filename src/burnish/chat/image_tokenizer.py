"""`ImageTokenizer`: tokenizes text with images, giving the same ids as the model's processor."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from burnish.chat.image_processor import ImageProcessor
from burnish.errors import UserError, first_line
from burnish.images import Image, ImageToken, plain_ids
from burnish.types import TokenIds


@dataclass(frozen=True)
class ImageTokenizer:
    """Expands a chat template's image marker to the image's tokens, and collapses them back."""

    tokenizer: Any
    processor: ImageProcessor
    _expansions: dict[tuple[int, int], tuple[str, int]] = field(default_factory=dict)
    """A cache of `ImageProcessor.expand`, by the image's width and height."""

    def encode(self, text: str, images: Sequence[Image], origin: str) -> TokenIds:
        """Tokenize rendered text, expanding its image markers to the tokens of `images`, in order.

        The text may have fewer markers than there are images. Raises `UserError` if the processor
        refuses an image, as Qwen's does if the image is very thin.
        """
        expanded, *pieces = text.split(self.processor.marker)
        placeholder, tokens = self.processor.placeholder, list[ImageToken]()
        for image, piece in zip(images[: len(pieces)], pieces, strict=True):
            try:
                expansion, count = self._expand(image)
            except (ValueError, RuntimeError, TypeError, ZeroDivisionError) as error:
                raise UserError(
                    f"{origin}: the model's processor refuses an image of {image.size[0]} x "
                    f"{image.size[1]} pixels: {first_line(error).rstrip('.')}. Change the image or "
                    "`model.processor_kwargs`."
                ) from None
            expanded += expansion + piece
            tokens += image.tokens(placeholder, count)
        ids, remaining = self._encode(expanded), iter(tokens)
        if ids.count(placeholder) != len(tokens):
            raise UserError(
                f"{origin}: the tokenizer does not give the image tokens that the model's "
                "processor does. Use the tokenizer that belongs to these weights."
            )
        return tuple(next(remaining) if token == placeholder else token for token in ids)

    def collapse(self, tokens: Sequence[int]) -> list[int]:
        """Replace each image's tokens with its marker, for an engine that expands markers itself.

        All other tokens are unchanged, so sampled tokens are never re-tokenized.
        """
        placeholder = self._decode([self.processor.placeholder])
        result, remaining = list[int](), list(reversed(tokens))
        while remaining:
            token = remaining.pop()
            if not isinstance(token, ImageToken):
                result.append(token)
                continue
            expansion, last = self._expand(token.image)[0], token + token.count - 1
            while token != last:
                token = remaining.pop()
            # The text around the placeholders, such as Gemma 3's newlines, may have merged into one
            # token with the neighboring text.
            before = expansion.partition(placeholder)[0]
            after = expansion.rpartition(placeholder)[2]
            left, right = list[int](), list[int]()
            while len(self._decode(left)) < len(before):
                left.insert(0, result.pop())
            while len(self._decode(right)) < len(after):
                right.append(remaining.pop())
            result += self._encode(self._decode(left).removesuffix(before) + self.processor.marker)
            remaining += reversed(self._encode(self._decode(right).removeprefix(after)))
        return result

    def _expand(self, image: Image) -> tuple[str, int]:
        if image.size not in self._expansions:
            text, count = self.processor.expand(image)
            self._expansions[image.size] = sys.intern(text), count  # Many sizes share one text.
        return self._expansions[image.size]

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(plain_ids(tokens), clean_up_tokenization_spaces=False)
