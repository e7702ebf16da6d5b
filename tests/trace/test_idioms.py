"""Real operator streams from tiny models on the CPU, with a kernel made up for each operator.

Their truth is transformers' own structure: the module or function that each operator ran in.
"""

import inspect
import json
import re
import time
from collections import defaultdict

import pytest
import torch
import transformers
from torch.profiler import ProfilerActivity, profile, record_function
from transformers.models.qwen3_5 import modeling_qwen3_5

import layersim
from layersim.trace.matching import match
from layersim.trace.timeline import enclosing, in_order

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
}
CONFIGS = {
    "llama": transformers.LlamaConfig(**SIZES, **HEADS),
    "qwen3": transformers.Qwen3Config(**SIZES, **HEADS),
    "qwen3.5": transformers.Qwen3_5TextConfig(**SIZES, **HEADS, **HYBRID),
}
MODULES = {
    "q_norm": {"rotary"},
    "k_norm": {"rotary"},
    "rotary_emb": {"rotary"},
    "input_layernorm": {"norm"},
    "post_attention_layernorm": {"norm"},
    "model.norm": {"norm"},
    "linear_attn.norm": {"gated_norm"},
    "mlp": {"swiglu"},
    "_proj": {"linear"},
    **{f"in_proj_{part}": {"linear"} for part in ("qkv", "z", "b", "a")},
    "self_attn": {"rotary", "attention", "attention_gate", "kv_cache"},
    "linear_attn": {"conv", "gdn_inputs", "gdn"},
    "layers.0": {"norm"},
    "layers.1": {"norm"},
}
"""By the end of its name, the ops of the arithmetic that a module does itself."""
ARITHMETIC = re.compile(r"aten::(b?mm|add|mul|pow|mean|rsqrt|neg|cat|silu|sigmoid|softplus|exp)")
BACKWARD = "autograd::engine::evaluate_function: "


@pytest.fixture(autouse=True)
def delta_rule_without_fla(monkeypatch):
    """An installed fla would be called, and has no kernels for the CPU."""
    rule = modeling_qwen3_5.torch_chunk_gated_delta_rule
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", inspect.unwrap(rule))


def marked(model):
    """Each module of `MODULES` records its key around its forward pass."""

    def mark(key, forward):
        def call(*args, **kwargs):
            with record_function(f"truth {key}"):
                return forward(*args, **kwargs)

        return call

    for name, module in model.named_modules():
        if key := next((key for key in MODULES if name.endswith(key)), None):
            module.forward = mark(key, module.forward)
    return model


def record(tmp_path, model, style, **options):
    tokens = torch.randint(64, (2, 8))
    model = marked(transformers.AutoModelForCausalLM.from_config(CONFIGS[model], dtype=torch.bfloat16, **options))
    if style in ("checkpoint", "reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": style == "reentrant"})
    detail = style == "stacks"
    with profile(activities=[ProfilerActivity.CPU], with_stack=detail, record_shapes=detail) as profiler:
        if style == "inference":
            with torch.inference_mode():
                model.eval()(tokens)
        else:
            model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    profiler.export_chrome_trace(str(tmp_path / "cpu.json"))
    return json.loads((tmp_path / "cpu.json").read_text())["traceEvents"]


def sorted_arithmetic(tmp_path, events):
    """The ops that were found, by phase and the module that ran the operator or made its node."""
    scopes = in_order(event for event in events if event.get("cat") in ("cpu_op", "user_annotation"))
    modules, makers, truth, kernels = {}, {}, {}, []
    for scope, outer in zip(scopes, enclosing(scopes, scopes), strict=True):
        name, number = scope["name"], scope.get("number", scope["args"].get("Sequence number"))
        module = name.removeprefix("truth ") if name.startswith("truth ") else modules.get(id(outer))
        if name.startswith(BACKWARD):
            module = None
        elif outer and outer["name"] == BACKWARD + name:
            module = makers.get(number)
        elif number is not None:
            if outer and outer["name"].endswith("Backward0"):
                module = None  # a checkpoint runs it again, inside the node of another module
            makers[number] = module
        modules[id(scope)] = module
        if module and ARITHMETIC.fullmatch(name):
            truth[f"k{len(truth)}"], args = module, {"correlation": len(truth)}
            call = {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "dur": 0, "args": args}
            kernel = {"cat": "kernel", "name": f"k{args['correlation']}", "tid": 7, "dur": 1, "args": args}
            kernels += [{**scope, **call}, {**kernel, "ts": len(truth)}]

    unmarked = [event for event in events if not event["name"].startswith("truth ")]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": unmarked + kernels}))
    found = defaultdict(set)
    for row in layersim.analyze(tmp_path / "trace.json").ops:
        for kernel in row.kernels:
            found[row.phase, truth[kernel.name]].add(row.op)
    return found


@pytest.mark.parametrize("style", ["train", "stacks", "checkpoint", "reentrant", "inference"])
@pytest.mark.parametrize("model", CONFIGS)
def test_arithmetic_goes_to_the_op_of_its_module(tmp_path, model, style):
    found = sorted_arithmetic(tmp_path, record(tmp_path, model, style))
    assert {site: ops for site, ops in found.items() if not ops <= MODULES[site[1]]} == {}
    assert found["forward" if style == "inference" else "backward", "mlp"] == {"swiglu"}
    attention = found["forward", "self_attn"]
    assert ("kv_cache" in attention, "attention_gate" in attention) == (style == "inference", model == "qwen3.5")
    if model == "qwen3.5":
        assert found["forward", "linear_attn"] == MODULES["linear_attn"]


def test_attention_in_plain_products(tmp_path):
    found = sorted_arithmetic(tmp_path, record(tmp_path, "llama", "train", attn_implementation="eager"))
    assert found["forward", "self_attn"] == found["backward", "self_attn"] == {"rotary", "attention"}


@pytest.mark.parametrize("style", ["checkpoint", "reentrant"])
def test_autograds_thread_may_reuse_the_numbers_of_the_forward_pass(tmp_path, style):
    """On a GPU the backward pass has its own thread, whose count starts again."""
    events = record(tmp_path, "qwen3", style)
    scopes = [event for event in events if event.get("cat") in ("cpu_op", "user_annotation")]
    start = min(scope["ts"] for scope in scopes if scope["name"].startswith(BACKWARD))
    numbered = [scope for scope in scopes if "Sequence number" in scope["args"]]
    forward = [scope["args"]["Sequence number"] for scope in numbered if scope["ts"] < start]
    expected = sorted_arithmetic(tmp_path, events)

    def on_its_own_thread(event):
        if event.get("cat") not in ("cpu_op", "user_annotation") or event["ts"] < start:
            return event
        args = dict(event["args"])
        if args.get("Sequence number", -1) > max(forward):
            args["Sequence number"] -= max(forward) - min(forward)
        return {**event, "tid": "autograd", "args": args, "number": event["args"].get("Sequence number")}

    assert sorted_arithmetic(tmp_path, list(map(on_its_own_thread, events))) == expected


def ops_of(stream):
    """`stream` is operators, each with `:op` if it has one."""
    names, expected = zip(*(word.partition(":")[::2] for word in stream.split()), strict=True)
    return [op or "" for op in match([f"aten::{name}" for name in names])], list(expected)


def all_of(op, names):
    return " ".join(f"{name}:{op}" for name in names.split())


@pytest.mark.parametrize(
    "stream",
    [
        f"linear {all_of('norm', 'add_ to square mean add sqrt div mul type_as')} linear",
        f"linear {all_of('swiglu', 'chunk silu mul')} linear",
        f"linear {all_of('gelu', 'gelu')} linear",
        f"cumsum {all_of('gated_norm', 'to silu mul pow mean add rsqrt mul mul to')} linear",
        f"linear {all_of('rotary', 'chunk mul mul sub mul mul add cat')} linear",
        f"{all_of('linear', 'linear to dropout linear linear mul add')} {all_of('norm', 'add rms_norm')}",
        all_of("loss", "linear div tanh mul to pad slice cross_entropy_loss"),
        f"linear {all_of('route', 'softmax topk sum div_')} {all_of('moe', 'sort index _grouped_mm chunk silu mul')} "
        f"{all_of('moe', '_grouped_mm mul index')} sum:moe_sum linear {all_of('moe_sum', 'sigmoid mul add')}",
        # These only resemble an idiom.
        "linear pow mean add linear",
        "linear silu linear add linear",
        "linear sigmoid mul linear",
        "conv1d silu conv1d",
        "linear add linear",
        "mul sum add rsqrt mul",
    ],
)
def test_variations_and_near_misses(stream):
    found, expected = ops_of(stream)
    assert found == expected


@pytest.mark.parametrize(
    "unit",
    ["view", "mul", "linear", "sigmoid exp neg add softplus mul cumsum cumsum", "linear softmax topk _grouped_mm"],
)
def test_matching_takes_linear_time(unit):
    """A pattern that was quadratic would take minutes here."""
    words = unit.split() * 5_000 + ["cumsum"] * 50_000
    started = time.process_time()
    assert len(match([f"aten::{word}" for word in words])) == len(words)
    assert time.process_time() - started < 5
