"""Sizes at which the contracts of the mixers' and Nemotron-H's ops are tested."""

DELTA = {"key_heads": 2, "value_heads": 4, "key_dim": 8, "value_dim": 12}
DPLR = {"heads": 4, "key_dim": 8, "value_dim": 12}
SSD = {"heads": 4, "head_dim": 12, "groups": 2, "state_dim": 8, "chunk_size": 32}
CASES = [
    ("conv", {"channels": 24, "width": 4, "bias": True}),
    ("ssd", SSD),
    ("group_squares", {"width": 24}),
    ("group_norm", {"groups": 2, "dim": 12, "split": False}),
    ("group_norm", {"groups": 1, "dim": 12, "split": True}),
    ("gdn", DELTA | {"l2_norm": True}),
    ("kda", DELTA),
    ("comba_inputs", {"key_heads": 2, "value_heads": 4, "key_dim": 8}),
    ("comba", DELTA),
    ("gated_norm", {"heads": 4, "dim": 12, "sigmoid": True}),
    ("token_shift", {"hidden": 24}),
    ("token_mix", {"hidden": 24}),
    ("squash", {"decay_rank": 8, "gate_rank": 12}),
    ("dplr_inputs", DPLR),
    ("dplr", DPLR | {"bounded": True}),
    ("dplr", DPLR | {"bounded": False}),
    ("dplr_norm", DPLR),
    ("relu2", {"width": 24}),
    ("route_sigmoid", {"experts": 8, "top_k": 3, "renormalize": True}),
    ("moe_relu2", {"hidden": 24, "width": 16, "experts": 8, "held": 8, "top_k": 3}),
    ("moe_relu2", {"hidden": 24, "width": 16, "experts": 8, "held": 2, "top_k": 3}),
    ("moe_add", {"hidden": 24, "top_k": 3}),
]
