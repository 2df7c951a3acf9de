"""What the families with sliding windows share."""

from typing import ClassVar, Literal

from octavo.loading.config import Size
from octavo.models.llama import Llama


class Windowed(Llama, kw_only=True):
    """A Llama in which some layers see only the latest tokens."""

    reads_layer_types: ClassVar[bool] = True  # In transformers, some families ignore them.

    sliding_window: Size | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def usually_slides(self, layer: int) -> bool:
        """The family's pattern, for a configuration without `layer_types`."""
        return True

    def slides(self, layer: int) -> bool:
        if self.layer_types is None or not self.reads_layer_types:
            return self.usually_slides(layer)
        return self.layer_types[layer] == "sliding_attention"

    def window(self, layer: int) -> int:
        return (self.sliding_window or 0) if self.slides(layer) else 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_covers_layers("layer_types", self.layer_types)
