"""`ImageProcessor`: turns an image into placeholder tokens and the vision tower's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from burnish.errors import UserError, first_line, import_extra
from burnish.images import Image


@dataclass(frozen=True, eq=False)
class ImageProcessor:
    """A model's `transformers` processor. It loads on first use, so text-only runs skip it."""

    name: str
    options: Mapping[str, Any]
    """The arguments of `from_pretrained` that locate the files, such as `revision`."""
    settings: Mapping[str, Any]
    """`model.processor_kwargs`: changes to the image processor's saved settings."""
    placeholder: int
    """The id of the token whose embedding the model replaces with an image's features."""

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        import_extra("PIL", "vision", "An image")
        try:
            processor = AutoProcessor.from_pretrained(self.name, **self.options)
            known = processor.image_processor.to_dict().keys()
        except ImportError as error:
            raise UserError(
                f"Images need more packages: pip install 'burnish[vision]'. {first_line(error)}"
            ) from error
        except Exception as error:  # The Hub, JSON and tokenizers raise their own types.
            raise UserError(
                f"Cannot load the image processor of {self.name}: {first_line(error)}"
            ) from error
        stock = processor.image_processor
        known |= stock.valid_kwargs.__annotations__.keys()
        settings = dict(self.settings)
        # The processor itself has a few settings, such as SmolVLM's number of tokens for a tile.
        for name in (settings.keys() - known) & processor.to_dict().keys():
            setattr(processor, name, settings.pop(name))
        if unknown := settings.keys() - known:
            raise UserError(
                f"`model.processor_kwargs`: {type(stock).__name__} has no setting `{min(unknown)}`."
            )
        if settings:
            processor.image_processor = type(stock).from_dict(stock.to_dict() | settings)
        return processor

    @property
    def marker(self) -> str:
        """The text that the chat template writes for an image, and that `expand` replaces."""
        return str(self.processor.image_token)

    def inputs(self, image: Image, before: str = "", after: str = "") -> Mapping[str, Any]:
        """Run the processor on the text `before`, the image and the text `after`, in that order.

        Returns the model's input tensors.
        """
        return self.processor(
            text=[before + self.marker + after],
            images=[[image.to_pil()]],
            add_special_tokens=False,
            return_tensors="pt",
        )

    def expand(self, image: Image) -> tuple[str, int]:
        """Return the text that replaces `marker`, and the number of placeholders in it.

        Both depend only on the image's width and height.
        """
        ids = self.inputs(image)["input_ids"][0].tolist()
        text = self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text, ids.count(self.placeholder)
