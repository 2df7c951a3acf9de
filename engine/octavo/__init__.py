"""Octavo's Python API: `from octavo import LLM, SamplingParams`.

Names load on first use, so that the server's front end can import this package without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from octavo.async_llm import AsyncLLM as AsyncLLM
    from octavo.errors import EngineAsleepError as EngineAsleepError
    from octavo.errors import EngineDeadError as EngineDeadError
    from octavo.errors import EngineGenerateError as EngineGenerateError
    from octavo.errors import InvalidRequest as InvalidRequest
    from octavo.errors import StartupError as StartupError
    from octavo.inputs import PromptType as PromptType
    from octavo.inputs import TextPrompt as TextPrompt
    from octavo.inputs import TokensPrompt as TokensPrompt
    from octavo.llm import LLM as LLM
    from octavo.lora.request import LoRARequest as LoRARequest
    from octavo.outputs import CompletionOutput as CompletionOutput
    from octavo.outputs import Logprob as Logprob
    from octavo.outputs import RequestOutput as RequestOutput
    from octavo.pooler_config import PoolerConfig as PoolerConfig
    from octavo.pooling.outputs import PoolingOutput as PoolingOutput
    from octavo.pooling.outputs import PoolingRequestOutput as PoolingRequestOutput
    from octavo.pooling_params import PoolingParams as PoolingParams
    from octavo.sampling_params import RequestOutputKind as RequestOutputKind
    from octavo.sampling_params import SamplingParams as SamplingParams
    from octavo.sampling_params import StructuredOutputsParams as StructuredOutputsParams
    from octavo.script_args import AsyncEngineArgs as AsyncEngineArgs
    from octavo.script_args import EngineArgs as EngineArgs
    from octavo.utils.argparse_utils import FlexibleArgumentParser as FlexibleArgumentParser
    from octavo.utils.print_utils import print_embeddings as print_embeddings

    AsyncLLMEngine = AsyncLLM
    ClassificationOutput = EmbeddingOutput = ScoringOutput = PoolingOutput
    ClassificationRequestOutput = EmbeddingRequestOutput = PoolingRequestOutput
    ScoringRequestOutput = PoolingRequestOutput

_MODULES = {
    "LLM": "llm",
    "AsyncLLM": "async_llm",
    "EngineArgs": "script_args",
    "AsyncEngineArgs": "script_args",
    "FlexibleArgumentParser": "utils.argparse_utils",
    "print_embeddings": "utils.print_utils",
    "PromptType": "inputs",
    "TextPrompt": "inputs",
    "TokensPrompt": "inputs",
    "LoRARequest": "lora.request",
    "RequestOutputKind": "sampling_params",
    "SamplingParams": "sampling_params",
    "StructuredOutputsParams": "sampling_params",
    "RequestOutput": "outputs",
    "CompletionOutput": "outputs",
    "Logprob": "outputs",
    "PoolerConfig": "pooler_config",
    "PoolingParams": "pooling_params",
    "PoolingOutput": "pooling.outputs",
    "PoolingRequestOutput": "pooling.outputs",
    "InvalidRequest": "errors",
    "StartupError": "errors",
    "EngineGenerateError": "errors",
    "EngineDeadError": "errors",
    "EngineAsleepError": "errors",
}
# vLLM's names for what is one class here.
_ALIASES = {"AsyncLLMEngine": "AsyncLLM"} | {
    task + kind: "Pooling" + kind
    for task in ("Classification", "Embedding", "Scoring")
    for kind in ("Output", "RequestOutput")
}
__all__ = [*_MODULES, *_ALIASES]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("octavo")
    name = _ALIASES.get(name, name)
    if name not in _MODULES:
        raise AttributeError(f"module 'octavo' has no attribute {name!r}")
    return getattr(import_module(f"octavo.{_MODULES[name]}"), name)
