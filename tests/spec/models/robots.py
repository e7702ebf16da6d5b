"""Robot models that are small enough for a CPU."""

from layersim.spec.io.files import validated
from layersim.spec.models.robot import VlaConfig

ATTENTION = {"type": "attention", "heads": 2, "kv_heads": 2, "head_dim": 16, "rotary_dim": 0, "bias": "all"}
GEMMA = {
    "layers": 2,
    "norm": {"weight": "zero_centered"},
    "blocks": {
        "attention": {"type": "attention", "heads": 4, "kv_heads": 2, "head_dim": 8},
        "mlp": {"type": "mlp", "width": 48, "activation": "gated_gelu"},
    },
    "pattern": [["attention", "mlp"]],
}
EXPERT = GEMMA | {
    "hidden": 16,
    "blocks": GEMMA["blocks"] | {"attention": GEMMA["blocks"]["attention"] | {"keys": "prefix"}},
}
GELU = {"type": "mlp", "width": 48, "activation": "gelu", "bias": True}
DIT = {
    "hidden": 32,
    "layers": 1,
    "time": [8, 16],
    "norm": {"type": "layer", "weight": "none", "adaptive": "scale_shift"},
    "blocks": {"cross": ATTENTION | {"keys": "cross"}, "mlp": GELU | {"norm": {"type": "layer", "weight": "none"}}},
    "pattern": [["cross", "mlp"]],
    "output": 24,
}


def small_robot(action, vision_width=40, **stages):
    vision = {"patches": 8, "patch_values": 12, "merge": 4, "hidden": 32, "layers": 1, "norm": {"type": "layer"}}
    vision |= {"blocks": {"attention": ATTENTION, "mlp": GELU | {"width": vision_width}}, "pattern": GEMMA["pattern"]}
    usual = {"vision": vision, "language": GEMMA | {"hidden": 48, "vocab": 50}}
    usual["action"] = action | {"rows": 5, "action_size": 6}
    merged = {name: usual.get(name, {}) | stages.get(name, {}) for name in usual | stages}
    return validated(VlaConfig, {"name": "robot", "views": 2, "steps": 2, "text_tokens": 3, "stages": merged}, "robot")
