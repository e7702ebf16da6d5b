"""A preset's choices for kinds of model, and the fallbacks in a preset that `tune` saves."""

import pytest

import layersim
from layersim.spec.io.own_files import TUNED_PRESET
from layersim.spec.request.options import make_request
from layersim.spec.request.presets import load_preset
from layersim.step.setup import make_setup


def chosen(model, op, **options):
    setup = make_setup(make_request(model, **{"gpu": "h200"} | options), None)
    names = {name for (_, of), name in setup.choice.items() if of.removesuffix("_decode") == op}
    return names, bool(setup.stand_ins)


@pytest.mark.parametrize("mode", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("options", "backend", "stands_in"),
    [
        ({}, "vllm_triton", False),
        ({"gpu": "h100"}, "vllm_triton", False),
        ({"gpu": "a100"}, "vllm_triton", False),
        ({"kv_dtype": "fp8"}, "vllm", True),
        ({"backends": {"attention": "vllm"}}, "vllm", False),
    ],
)
def test_a_multimodal_gemma_runs_triton_attention(mode, options, backend, stands_in):
    assert chosen("gemma3-27b", "attention", mode=mode, **options) == ({backend}, stands_in)


def test_fa3_is_no_stand_in_for_other_models():
    assert chosen("llama31-8b", "attention", kv_dtype="fp8") == ({"vllm"}, False)


def test_the_scan_s_output_is_copied_for_every_mixer_but_ssd():
    assert chosen("mamba2-2.7b", "state_store")[0] == chosen("qwen35-9b", "state_store", mixer="ssd")[0] == {"torch"}
    assert chosen("qwen35-9b", "state_store")[0] == {"vllm"}


def test_a_window_in_triton_attention_slows_as_fewer_segments_share_it():
    def window_ms(context):
        result = layersim.simulate("gemma3-27b", gpu="h200", tp=4, mode="decode", seqlens=context)
        return next(row.ms for row in result.ops if (row.op, row.block) == ("attention", "window_attention"))

    short, middle, long = map(window_ms, (2048, 8192, 32768))
    assert 1.5 * short < middle < long / 1.5


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("sdd: {backends: {norm: vllm}}", "did you mean ssd"),
        ("ssd: {norm: vllm}", "for_models.ssd"),
        ("ssd: {backends: {norm: vlm}}", "for_models.ssd.backends.norm"),
    ],
)
def test_a_mistake_is_refused_even_for_a_model_without_the_trait(tmp_path, section, message):
    (tmp_path / "p.yaml").write_text(f"backends: {{}}\nfor_models:\n  {section}\n")
    with pytest.raises(layersim.LayersimError, match=message):
        chosen("llama31-8b", "norm", preset=tmp_path / "p.yaml")


def test_a_tuned_preset_falls_back_at_shapes_that_its_winners_decline(tmp_path):
    path, step = tmp_path / "tuned.yaml", {"tp": 4, "mode": "decode", "gpu": "h200"}
    tuning = layersim.tune("qwen35-122b", save=path, batch=4, backends={"moe": "triton_decode"}, **step)
    assert (tuning.backends["moe"], tuning.backends["linear"]) == ("triton_decode", "triton")
    assert load_preset(path).backends["embedding"] == ("compile",)
    for batch, moe, linear in ((4, "triton_decode", "triton"), (512, "vllm", "torch")):
        found = [chosen("qwen35-122b", op, preset=path, batch=batch, **step)[0] for op in ("moe", "linear")]
        assert found == [{moe}, {linear}]
    TUNED_PRESET.check(path)  # a later tune may replace it
    path.write_text(path.read_text().replace("embedding: compile", "embedding: [compile, torch]"))
    with pytest.raises(layersim.LayersimError, match="not a preset that layersim wrote"):
        TUNED_PRESET.check(path)
