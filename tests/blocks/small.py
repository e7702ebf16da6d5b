"""Small fp32 models in which every weight matters."""

import torch

from layersim.blocks.base import BuildContext, run_reference
from layersim.blocks.model import Model
from layersim.spec.models.config import ModelConfig
from layersim.spec.request.values import Values
from tests.ops.compare import CPU

# Every kind of block, with sizes that differ so that swapped axes show.
HYBRID = ModelConfig.model_validate(
    {
        "name": "hybrid",
        "hidden": 40,
        "layers": 3,
        "vocab": 96,
        "norm": {"zero_centered": True},
        "blocks": {
            "gdn": {"type": "gdn", "key_heads": 4, "value_heads": 8, "key_dim": 8, "value_dim": 12},
            "attention": {
                "type": "attention",
                "heads": 8,
                "kv_heads": 2,
                "head_dim": 16,
                "rotary_dim": 4,
                "qk_norm": True,
                "output_gate": True,
            },
            "mlp": {"type": "mlp", "width": 48},
            "moe": {"type": "moe", "experts": 8, "top_k": 3, "width": 32, "shared_width": 24},
        },
        "pattern": [["gdn", "moe"], ["attention", "moe"], ["gdn", "mlp"]],
    }
)


def build(rank, runner=run_reference, dtype=torch.float32, **values):
    names = tuple(name for layer in rank.config.layer_list() for name in layer)
    return Model(BuildContext(rank, CPU, dtype, Values(**values), runner), names)


@torch.no_grad()
def randomised(module):
    """Each block's output is about as large as the residual stream, and some GDN heads remember for long."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        if name.lower().endswith("a_log"):
            weight.uniform_(-5, 0.5, generator=generator)
        elif weight.ndim == 1:
            weight.uniform_(0.3, 1.2, generator=generator)
        else:
            weight.normal_(0, 1 if "embed" in name else weight.shape[-1] ** -0.5, generator=generator)
    return module


def random_sequences(*lengths, vocab=HYBRID.vocab):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(vocab, (length,), generator=generator) for length in lengths]


def passes_of(model, sequences, chunk=None):
    batches = [batch for _, batch in model.prepare(tuple(map(len, sequences)), chunk)]
    return list(zip(torch.cat(sequences).split([batch.tokens for batch in batches]), batches, strict=True))


def run(model, passes):
    """[sequences, vocab]: the logits of each sequence's last token, from the pass that ends it."""
    logits = {}
    for ids, batch in passes:
        logits.update(zip((piece.sequence for piece in batch.pieces), model(ids, batch), strict=True))
    return torch.stack(list(logits.values()))


def prefill(model, sequences, chunk=None):
    return run(model, passes_of(model, sequences, chunk))


def watch(op_name, seen):
    """A runner that appends the arguments and the result of each call of one op to `seen`."""

    def runner(block, op, args):
        result = op.reference(*args)
        if op.name == op_name:
            seen.append((args, result))
        return result

    return runner
