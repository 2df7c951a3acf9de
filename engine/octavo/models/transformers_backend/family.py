"""The family of every decoder that transformers implements with its attention interface."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from octavo.distributed.shard import ALONE, Shard
from octavo.errors import StartupError
from octavo.kv_cache.storage import CacheRegistry
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.config import Rope
from octavo.loading.quantization import Quantization, read_quantization
from octavo.loading.weights import Weights
from octavo.models.base import Family
from octavo.models.transformers_backend.inspection import inspect_module, longest_context
from octavo.models.transformers_backend.interface import Halves
from octavo.models.transformers_backend.isolation import check_isolation, check_positions
from octavo.models.transformers_backend.loading import load_module, new_module, read_classes
from octavo.models.transformers_backend.model import PagedLayer, TransformersModel
from octavo.models.transformers_backend.probe import LayerSpec, probe_layers
from octavo.models.transformers_backend.refusal import Unsupported, refusing
from octavo.options import EngineOptions

_META = torch.device("meta")


class TransformersFamily(Family, kw_only=True):
    checkpoint: Checkpoint
    model_class: Any
    config: Any
    dummy_seed: int | None  # None means that the weights come from the files.

    def weights(
        self,
        dtype: torch.dtype,
        device: torch.device,
        quantization: Quantization | None = None,
        files: Sequence[Path] = (),
        shard: Shard = ALONE,
    ) -> Weights:
        """They only count the module's tensors, as transformers reads the files."""
        return Weights(dtype, device)

    def weights_on_meta(self, dtype: torch.dtype) -> Weights:
        weights = self.weights(dtype, _META)
        _declare(new_module(self.model_class, self.config, dtype, _META), weights)
        return weights

    def build(self, weights: Weights, cache: CacheRegistry) -> TransformersModel:
        """This also fills the weights, because only a forward pass shows what the layers need."""
        name, max_length = self.checkpoint.name, cache.config.max_length
        with refusing(name, "loading it"), torch.inference_mode(False):
            module = self.filled_module(weights.dtype, weights.device)
        _declare(module, weights)
        with refusing(name, "a trial step"), torch.inference_mode(False), torch.no_grad():
            halves = Halves(module)
            specs = probe_layers(halves, max_length)
            check_isolation(halves, max_length)
            check_positions(halves)
        layers = [PagedLayer(cache, _with_float32_sinks(each, weights)) for each in specs]
        return TransformersModel(halves, layers, weights.dtype)

    def filled_module(self, dtype: torch.dtype, device: torch.device) -> Any:
        if self.dummy_seed is None:
            return load_module(self.model_class, self.config, self.checkpoint.folder, dtype, device)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(self.dummy_seed % 2**64)
            return new_module(self.model_class, self.config, dtype, device)


def read_transformers_family(checkpoint: Checkpoint, options: EngineOptions) -> TransformersFamily:
    fields = checkpoint.read_json("config.json")
    with refusing(checkpoint.name, "building it from config.json"):
        model_class, config = read_classes(fields)
        if feature := _missing_feature(checkpoint, options):
            raise Unsupported(f"only Octavo's own families support {feature}")
        inspect_module(module := new_module(model_class, config, torch.float32, _META))
        text = config.get_text_config(decoder=True)
        vocab_size, hidden_size = module.get_input_embeddings().weight.shape
        longest = longest_context(text)
        return TransformersFamily(
            model_type=fields["model_type"],
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            num_hidden_layers=getattr(text, "num_hidden_layers", 1),
            num_attention_heads=getattr(text, "num_attention_heads", 1),
            max_position_embeddings=longest,
            dtype=fields.get("dtype") or fields.get("torch_dtype"),
            rope_parameters=Rope(original_max_position_embeddings=longest),  # The module rotates.
            checkpoint=checkpoint,
            model_class=model_class,
            config=config,
            dummy_seed=(options.seed or 0) if options.load_format == "dummy" else None,
        )


def _missing_feature(checkpoint: Checkpoint, options: EngineOptions) -> str | None:
    try:
        is_quantized = read_quantization(checkpoint, options.quantization, _META) is not None
    except StartupError:  # Its advice is to choose another scheme, which would not help.
        is_quantized = True
    wanted = {
        "--tensor-parallel-size above 1": options.tensor_parallel_size > 1,
        "quantized weights": is_quantized,
        "--kv-cache-dtype fp8": options.has_fp8_cache,
        "LoRA adapters": options.enable_lora or checkpoint.adapter,
        "speculative decoding": options.asks_for_speculation,
        "--deterministic": options.deterministic,
    }
    return next((feature for feature, is_wanted in wanted.items() if is_wanted), None)


def _with_float32_sinks(spec: LayerSpec, weights: Weights) -> LayerSpec:
    """Attention takes them so. The copy is made again whenever the weights change."""
    if (sinks := spec.options.sinks) is None or sinks.dtype == torch.float32:
        return spec
    widened = sinks.float()

    def fill() -> None:
        widened.copy_(sinks)

    weights.derived.append((widened, fill))
    return spec._replace(options=replace(spec.options, sinks=widened))


def _declare(module: Any, weights: Weights) -> None:
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        weights.declare(name, *tensor.shape, into=tensor)
    weights.constants |= {name for name, _ in module.named_buffers()}
    first_names = {tensor: name for name, tensor in module.named_parameters()}
    for name, tensor in module.named_parameters(remove_duplicate=False):
        weights.aliases[name] = first_names[tensor]
