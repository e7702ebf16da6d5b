import copy

import pytest
from transformers import LlamaConfig, Qwen3_5TextConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding

from layersim.spec.models.huggingface import import_config
from layersim.spec.models.rope import frequencies

ORIGINAL = {"original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}


@pytest.mark.parametrize(
    ("config_class", "module"),
    [(LlamaConfig, LlamaRotaryEmbedding), (Qwen3_5TextConfig, Qwen3_5TextRotaryEmbedding)],
)
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.5},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
        YARN,
        YARN | {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0},
        YARN | {"attention_factor": 1.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    ],
)
def test_frequencies_equal_those_of_transformers(config_class, module, rope):
    config = config_class(rope_parameters=rope | {"rope_theta": 5e5}, max_position_embeddings=32768)
    expected = module(copy.deepcopy(config))
    inverse, factor = frequencies(import_config(config.to_dict(), "m").blocks["attention"])
    assert inverse == pytest.approx(expected.inv_freq.tolist(), rel=1e-5)
    assert factor == pytest.approx(expected.attention_scaling)
