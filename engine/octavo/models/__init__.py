"""The model families, by the `model_type` of their configuration."""

from octavo.loading.checkpoint import Checkpoint
from octavo.loading.config import read_config
from octavo.models.base import Family
from octavo.models.bloom import Bloom
from octavo.models.deepseek_v3 import DeepSeekV3, DeepSeekV32
from octavo.models.deepseek_v4 import DeepSeekV4
from octavo.models.gemma import Gemma2, Gemma3
from octavo.models.gemma4 import Gemma4, Gemma4Unified
from octavo.models.glm4 import Glm4
from octavo.models.glm4_moe import Glm4Moe, Glm4MoeLite
from octavo.models.glm4v import Glm4V, Glm4VMoe, GlmOcr
from octavo.models.glm_moe_dsa import GlmMoeDsa
from octavo.models.gpt2 import Gpt2
from octavo.models.gpt_neox import GptNeoX
from octavo.models.gpt_oss import GptOss
from octavo.models.hunyuan_vl import HunyuanVl
from octavo.models.k2_horizon import K2Horizon
from octavo.models.lfm2 import Lfm2, Lfm2Moe
from octavo.models.llama import Llama
from octavo.models.minimax_m2 import MiniMaxM2
from octavo.models.ministral3 import Ministral3
from octavo.models.mistral import Mistral
from octavo.models.mixtral import Mixtral
from octavo.models.mllama import Mllama
from octavo.models.nemotron_h import NemotronH
from octavo.models.paddleocr_vl import PaddleOcr
from octavo.models.phi3 import Phi3
from octavo.models.qwen import Qwen2, Qwen3
from octavo.models.qwen3_5 import Qwen35, Qwen35Moe
from octavo.models.qwen3_moe import Qwen3Moe
from octavo.models.qwen3_next import Qwen3Next

FAMILIES: dict[str, type[Family]] = {
    "bloom": Bloom,
    "deepseek_v3": DeepSeekV3,
    "deepseek_v32": DeepSeekV32,
    "deepseek_v4": DeepSeekV4,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4Unified,
    "glm4": Glm4,
    "glm4_moe": Glm4Moe,
    "glm4_moe_lite": Glm4MoeLite,
    "glm4v_moe_text": Glm4VMoe,
    "glm4v_text": Glm4V,
    "glm_moe_dsa": GlmMoeDsa,
    "glm_ocr_text": GlmOcr,
    "gpt2": Gpt2,
    "gpt_neox": GptNeoX,
    "gpt_oss": GptOss,
    "hunyuan_vl_text": HunyuanVl,
    "k2_horizon": K2Horizon,
    "kimi_k2": DeepSeekV3,
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2Moe,
    "llama": Llama,
    "minimax_m2": MiniMaxM2,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "mllama_text_model": Mllama,
    "nemotron_h": NemotronH,
    "paddleocr_vl_text": PaddleOcr,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
}


def read_family(checkpoint: Checkpoint) -> Family:
    return read_config(checkpoint, FAMILIES)
