"""One rank of a model, or of a few of its layers."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from layersim.blocks.attention import SoftmaxAttention
from layersim.blocks.base import Block, BuildContext
from layersim.blocks.delta import Comba, KimiDeltaAttention
from layersim.blocks.ffn import ClampedExperts, GegluMlp, MixtureOfExperts, Mlp, Relu2Experts, Relu2Mlp, SigmoidExperts
from layersim.blocks.fp8 import Operand, unquantised
from layersim.blocks.gdn import GatedDeltaNet
from layersim.blocks.mla import LatentAttention
from layersim.blocks.network import Network
from layersim.blocks.norm import norms_around
from layersim.blocks.rwkv import Rwkv7, share_first_values
from layersim.blocks.ssd import Mamba2
from layersim.blocks.vocabulary import Embedding, Head
from layersim.ops.batch import Batch

Kinds = Mapping[str, Callable[[BuildContext, str, Any], Block]]

BLOCKS: Kinds = {
    "gdn": GatedDeltaNet,
    "kda": KimiDeltaAttention,
    "comba": Comba,
    "dplr": Rwkv7,
    "ssd": Mamba2,
    "attention": SoftmaxAttention,
    "mla": LatentAttention,
    "mlp": Mlp,
    "geglu_mlp": GegluMlp,
    "moe": MixtureOfExperts,
    "sigmoid_moe": SigmoidExperts,
    "clamped_moe": ClampedExperts,
    "relu2_mlp": Relu2Mlp,
    "relu2_moe": Relu2Experts,
}


class Model(Network):
    """Each block owns the all-reduce and the norm that follow it, so a block's time scales with its count."""

    def __init__(self, context: BuildContext, block_names: tuple[str, ...], kinds: Kinds = BLOCKS) -> None:
        config, embedding = context.config, Embedding(context)
        # Token ids come from this rank's vocabulary, because without the all-reduce any other id would embed to zeros.
        super().__init__(context, range(embedding.first, embedding.first + config.vocab))
        self.embedding = embedding
        blocks = [kinds[config.blocks[name].type](context, name, config.blocks[name]) for name in block_names]
        share_first_values(blocks)
        self.blocks = nn.ModuleList(blocks)
        # If only some layers are built, the last norm quantises as if the first block followed it again.
        whole = len(blocks) == sum(map(len, config.layer_list()))
        self.norms = nn.ModuleList(norms_around(context, [embedding, *blocks], "plain" if whole else blocks[0].reads))
        self.head = Head(context, embedding.weight if config.tie_embeddings else None)

    def forward(self, ids: Tensor, batch: Batch) -> Tensor:
        """The logits of each sequence's last token."""
        return self.head(self.hidden(ids, batch), batch)

    def hidden(self, ids: Tensor, batch: Batch) -> Tensor:
        first_norm, *norms = self.norms
        x, residual = first_norm(self.embedding(ids), None)
        for block, norm in zip(self.blocks, norms, strict=True):
            x, residual = norm(block(x, batch), residual)
        # If that last norm gives only FP8, the head reads the residual, which has the same size.
        return residual if isinstance(x, Operand) and x.plain is None else unquantised(x)
