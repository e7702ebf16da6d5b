import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layersim.spec.errors import LayersimError
from layersim.spec.models.catalog import load_model
from layersim.spec.models.config import ModelConfig
from layersim.spec.request.parallelism import Parallelism, shard


def test_one_rank_of_122b():
    config = shard(load_model("qwen35-122b"), Parallelism(tp=4)).config
    gdn, attention, moe = (config.blocks[name] for name in ("gdn", "attention", "moe"))
    assert (config.hidden, config.vocab) == (3072, 62080)
    assert (gdn.key_heads, gdn.value_heads, attention.heads, attention.kv_heads) == (4, 16, 8, 1)
    assert (moe.experts, moe.width, moe.shared_width) == (256, 256, 256)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (
            "qwen35-122b",
            {"tp": 3},
            "--tp 3 does not divide qwen35-122b's 32 attention heads; use 1, 2, 4, 8 or 16",
        ),
        ("qwen35-122b", {"tp": 32}, "16 GDN key heads"),
        ("qwen35-27b", {"tp": 6}, "4 KV heads; use 1, 2, 4 or 8"),
        ("tiny", {"tp": 0}, "use 1, 2 or 4"),
        ("tiny", {"tp": True}, "not a whole number"),
        ("qwen35-4b", {"tp": 2, "ep": True}, "qwen35-4b has none"),
    ],
)
def test_an_invalid_split_is_refused(model, options, message):
    with pytest.raises(LayersimError, match=message):
        shard(load_model(model), Parallelism(**options))


SIZES = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 16, 24, 48])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(SIZES, min_size=7, max_size=7), st.integers(1, 99), st.integers(1, 4), st.booleans())
def test_the_ranks_add_up_to_the_model(sizes, vocab, tp, ep):
    kv, group, keys, width, experts, routed, shared = sizes
    blocks = {
        "attention": {"type": "attention", "heads": kv * group, "kv_heads": kv, "head_dim": 8},
        "gdn": {"type": "gdn", "key_heads": keys, "value_heads": 2 * keys},
        "mlp": {"type": "mlp", "width": width},
        "moe": {"type": "moe", "experts": experts, "top_k": 1, "width": routed, "shared_width": shared},
    }
    config = ModelConfig(name="m", hidden=8, layers=1, vocab=vocab, blocks=blocks, pattern=[list(blocks)])
    split = [kv * group, keys, width, shared, experts if ep else routed]
    if any(size % tp for size in split) or (kv % tp and tp % kv):
        with pytest.raises(LayersimError, match="; use 1"):
            shard(config, Parallelism(tp, ep))
        return
    ranks = [shard(config, Parallelism(tp, ep), index) for index in range(tp)]
    part = ModelConfig.model_validate(ranks[0].config.model_dump())
    attention, gdn, mlp, moe = part.blocks.values()
    assert vocab <= part.vocab * tp < vocab + tp
    assert (attention.heads * tp, attention.kv_heads * tp) == (kv * group, max(kv, tp))
    assert (gdn.value_heads * tp, mlp.width * tp, moe.shared_width * tp) == (2 * keys, width, shared)
    for expert in range(experts):
        assert sum(moe.width for rank in ranks if expert in rank.experts(moe)) == routed


def test_a_rank_beyond_the_split_is_refused():
    with pytest.raises(LayersimError, match="has no rank 2"):
        shard(load_model("tiny"), Parallelism(2), 2)
