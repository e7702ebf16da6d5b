"""Training through the public functions, with the CPU standing in for a card where one is needed."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
from rich.console import Console

import layersim
from layersim import LayersimError
from layersim.estimate import links, store, store_format
from layersim.measure.training.checking import check_training, training_trials
from layersim.ops import OPS
from layersim.report.terminal.step import print_result
from layersim.spec.calls import Shape
from layersim.spec.cards import CARDS, CPU
from layersim.spec.request.options import make_request
from layersim.spec.results.saved import read_result
from layersim.step import setup
from layersim.studies import calibrate
from tests.blocks.small import HYBRID

TRAIN = {"mode": "train", "seqlens": 48}
ESTIMATE = TRAIN | {"gpu": "h200", "preset": "torch"}


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """What the CPU measures, filed as an H200's so that the link tables apply."""
    folder = tmp_path_factory.mktemp("training")
    (folder / "grid.yaml").write_text(
        "models: [unused]\npreset: torch\nworkloads: [{mode: train, seqlens: 32, values: true},\n"
        "  {mode: train, seqlens: 64, accumulate: 2, optimizer_state: fp32}]\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        card = replace(CPU, generation=1, peak_flops=1e11, peak_bytes=1e10)
        patch.setattr(calibrate, "local_gpu", lambda progress: card)
        options = {"grid": folder / "grid.yaml", "store": folder / "cpu"}
        done = layersim.calibrate([HYBRID], **options)
        assert (done.measured, done.failures, layersim.calibrate([HYBRID], **options).planned) == (2, (), ())
    store.save(CARDS["h200"], store.read("cpu", folder / "cpu").points, folder / "h200")
    return folder


@pytest.fixture
def estimate(calibrated, monkeypatch):
    monkeypatch.setenv("LAYERSIM_STORE", str(calibrated / "h200"))
    monkeypatch.setattr(store, "SHIPPED", calibrated / "nothing")
    return lambda **options: layersim.simulate(HYBRID, **(ESTIMATE | options))


def ms(result, op, phase=None):
    return sum(row.ms for row in result.ops if row.op == op and phase in (None, row.phase))


def test_an_estimate_has_the_rows_and_the_memory_of_a_measurement(estimate, tmp_path):
    estimated = estimate(checkpoint=True)
    measured = layersim.simulate(HYBRID, **TRAIN, device="cpu", checkpoint=True)
    rows = [{(r.op, r.block, r.phase, r.calls) for r in each.ops if r.ms} for each in (estimated, measured)]
    assert rows[0] == rows[1]
    assert estimated.memory_gib.peak == pytest.approx(measured.memory_gib.peak, rel=0.1)
    assert list(measured.phases_ms) == ["forward", "recompute", "backward", "optimizer"]
    assert sum(measured.phases_ms.values()) == pytest.approx(measured.total_ms)
    (tmp_path / "run.json").write_text(json.dumps(estimated.to_dict()))
    assert read_result(tmp_path / "run.json") == estimated
    console = Console(width=100, record=True)
    print_result(estimated, console)
    assert "forward recompute backward optimizer ms share" in " ".join(console.export_text().split())


def test_checkpointing_repeats_the_layers_and_lowers_the_memory_and_the_mfu(estimate):
    plain, again = estimate(), estimate(checkpoint=True)
    assert ms(again, "gdn", "recompute") == pytest.approx(ms(plain, "gdn", "forward"))
    assert ms(again, "loss", "recompute") == 0
    assert again.memory_gib.activations < plain.memory_gib.activations
    assert again.mfu == pytest.approx(plain.mfu * plain.total_ms / again.total_ms)
    forward_flops = sum(row.flops for row in plain.ops if row.phase == "forward")
    assert plain.mfu == pytest.approx(3 * forward_flops / 989e12 / (plain.total_ms / 1e3))


def test_accumulation_repeats_all_but_the_optimizer(estimate):
    one, two, four = (estimate(accumulate=count) for count in (1, 2, 4))
    assert ms(four, "linear") == pytest.approx(4 * ms(one, "linear"))
    assert ms(four, "optimizer") == pytest.approx(ms(one, "optimizer"))
    sums = [ms(each, "autograd") - count * ms(one, "autograd") for count, each in ((2, two), (4, four))]
    assert sums[1] == pytest.approx(3 * sums[0]) and sums[0] > 0
    assert four.tokens_per_s == pytest.approx(4 * 48 / four.total_ms * 1e3)
    assert four.memory_gib.gradients == four.memory_gib.weights
    assert estimate(optimizer_state="fp32").memory_gib.optimizer == 3 * one.memory_gib.optimizer


def test_every_block_and_the_head_sum_their_inputs_gradient_over_the_ranks(estimate):
    rows = [row for row in estimate(tp=2, checkpoint=True).ops if row.collective]
    calls = {phase: sum(r.calls for r in rows if r.phase == phase) for phase in ("forward", "recompute", "backward")}
    assert calls == {"forward": 1 + 6 + 2, "recompute": 6, "backward": 6 + 1}


def test_replicas_wait_only_for_what_compute_does_not_hide(estimate):
    alone, plain, sharded = estimate(), estimate(dp=8), estimate(dp=8, fsdp=True)
    embedding_bytes = 2 * HYBRID.hidden * (HYBRID.vocab + 1)
    assert plain.comm_ms == pytest.approx(
        links.collective_ms("h200", "all_reduce", 8, embedding_bytes, None, "nccl")[0]
    )
    assert plain.training.dp_traffic_ms > 5 * plain.comm_ms
    assert any("hide behind" in note for note in plain.notes)
    assert {row.op for row in sharded.ops if row.collective} == {"all_gather", "reduce_scatter"}
    assert sharded.memory_gib.optimizer == alone.memory_gib.optimizer / 8
    assert ms(sharded, "optimizer") == pytest.approx(ms(alone, "optimizer") / 8)
    slow = estimate(dp=16, inter_node_bandwidth=1e-7)
    assert slow.comm_ms == pytest.approx(slow.training.dp_traffic_ms - alone.phases_ms["backward"])
    assert estimate(dp=16).ops == estimate(dp=16, inter_node_bandwidth=50).ops


def test_the_first_micro_batch_is_not_counted_as_accumulating():
    def calls(accumulate):
        result = layersim.simulate("qwen35-9b", gpu="h200", mode="train", accumulate=accumulate)
        return sum(row.calls for row in result.ops if (row.block, row.op) == ("attention", "autograd"))

    assert [calls(n) for n in (1, 2, 3)] == [8, 2 * 8 + 8, 3 * 8 + 2 * 8]


@pytest.mark.parametrize("state", ["bf16", "fp32"])
def test_a_shard_makes_the_same_calls_on_less_data(state):
    step = {"gpu": "h200", "mode": "train", "accumulate": 2, "optimizer_state": state, "dp": 8}
    whole, sharded = (layersim.simulate("qwen35-9b", **step, fsdp=fsdp) for fsdp in (False, True))

    def counts(result):
        rows = [row for row in result.ops if not row.collective]
        calls = {(row.block, row.op, row.phase): row.calls for row in rows}
        kernels = [(row.block, row.op, row.phase, kernel) for row in rows for kernel in row.kernels]
        return calls, {(*site, k.name): k.calls for *site, k in kernels if "multi_tensor_apply" not in k.name}

    assert counts(sharded) == counts(whole)
    assert sharded.launches < whole.launches
    for row in sharded.ops:
        if row.op == "optimizer":
            assert min(kernel.calls for kernel in row.kernels) >= row.calls >= 1
            assert sum(kernel.ms for kernel in row.kernels) == pytest.approx(row.ms)


def test_training_points_keep_their_memory_and_leave_prefill_estimates_alone(calibrated, monkeypatch):
    points = store.read("cpu", calibrated / "cpu").points
    assert store_format.loads(store_format.dumps(CARDS["h200"], points))[1][0].samples[0].series.phase == "forward"
    loss = next(s for s in points[0].samples if (s.series.op, s.series.phase) == ("loss", "forward"))
    assert loss.saved_bytes == pytest.approx(4 * loss.shape.tokens * HYBRID.vocab, abs=16)
    assert {
        s.series.values for p in points for s in p.samples if (s.series.op, s.series.phase) == ("moe", "backward")
    } == {"random", "balanced", "skewed"}
    before = layersim.simulate("qwen35-2b", gpu="h200")
    monkeypatch.setenv("LAYERSIM_STORE", str(calibrated / "h200"))
    assert layersim.simulate("qwen35-2b", gpu="h200") == before


def test_an_estimate_imports_no_compiler(calibrated):
    code = (
        f"import os, sys, layersim; os.environ['LAYERSIM_STORE'] = {str(calibrated / 'h200')!r}\n"
        "layersim.simulate('tiny', mode='train', gpu='h200', preset='torch', checkpoint=True, accumulate=2, "
        "optimizer_state='fp32', tp=2)\nprint('torch._dynamo' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_without_training_data_an_estimate_says_how_to_get_some(monkeypatch):
    shipped = store.read("h200")
    prefill = replace(shipped, points=tuple(point for point in shipped.points if point.mode == "prefill"))
    monkeypatch.setattr(store, "read", lambda *args, **options: prefill)
    with pytest.raises(LayersimError, match=r"no step with --mode train has been measured .* calibrate --mode train"):
        layersim.simulate("qwen35-2b", mode="train", gpu="h200")


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("qwen35-2b", {"dtype": "fp8"}, "block scales is not modelled.* bf16, fp8-tensor or fp8-row"),
        (HYBRID.model_copy(update={"dtype": "fp8-row"}), {}, "does not say how it is trained"),
        ("pi0", {"dtype": "fp8-tensor"}, "not modelled for robot models"),
        ("pi0", {"checkpoint_policy": "selective"}, "not modelled for robot models"),
        ("tiny", {"checkpoint": True, "checkpoint_policy": "none"}, "contradicts"),
        ("pi0", {"steps": 4}, "one denoising pass"),
        ("tiny", {"chunk": 64}, "--accumulate"),
        ("tiny", {"seqlens": "1+1"}, "no next token"),
        ("tiny", {"fsdp": True}, "--dp 2"),
        ("tiny", {"optimizer_state": "fp8"}, "bf16 or fp32"),
        ("tiny", {"mode": "prefill", "dp": 2, "fsdp": True}, "add --mode train"),
        ("qwen35-2b", {"backends": {"gdn": "flashinfer"}}, "no backward pass.* fla, flash_qla or torch"),
        ("qwen35-2b", {"backends": {"conv": "vllm"}}, "no backward pass.* fla, torch or triton_train"),
        ("qwen35-2b", {"preset": "vllm"}, "vllm cannot be used: it has no backward pass.* can be"),
    ],
)
def test_what_cannot_be_trained_is_refused(monkeypatch, model, options, words):
    monkeypatch.setattr(setup, "not_installed", lambda backend: None)
    with pytest.raises(LayersimError, match=words):
        setup.make_setup(make_request(model, **({"mode": "train"} | options)), CARDS["h200"])


@pytest.mark.parametrize("preset", [None, "transformers"])
@pytest.mark.parametrize("model", ["qwen35-122b", "nemotron-h-56b", "kda", "comba", "dplr"])
def test_the_presets_train_every_mixer_without_a_substitute(monkeypatch, model, preset):
    monkeypatch.setattr(setup, "not_installed", lambda backend: None)
    name, mixer = (model, None) if "-" in model else ("qwen35-9b", model)
    found = setup.make_setup(make_request(name, mode="train", tp=4, mixer=mixer, preset=preset), CARDS["h200"])
    assert found.warnings == ()
    assert found.plan.mode.least_bytes(found.plan) < CARDS["h200"].memory_bytes / 2


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gdn_without_betas_gradient", "no gradient for argument 4"),
        ("gdn_that_fails_under_strong_decay", "strong decay"),
    ],
)
def test_checking_finds_a_wrong_gate_gradient(name, words):
    like = Shape.of(0, key_heads=1, value_heads=2, key_dim=8, value_dim=8)
    verdict = check_training(
        "gdn", f"tests.blocks.training.kernels:{name}", training_trials(OPS["gdn"], like)[1:2], CPU
    )
    assert (verdict.status, words in verdict.reason) == ("failed", True)


def test_verify_checks_the_backends_that_train_and_fails_one_that_cannot():
    named = {"gated_norm": "transformers", "loss": "torch", "moe": ["torch", "vllm"]}
    verdicts = layersim.verify(HYBRID, mode="train", device="cpu", backends=named)
    assert [(v.backend, v.reason) for v in verdicts if v.status != "passed"] == [("vllm", "it has no backward pass")]
    assert len(verdicts) == 4
