"""One rank of a model in a decode step: the same blocks, then the sampler, and with drafts the MTP layer."""

import torch
from torch import Tensor, nn

from layersim.blocks.base import Block, BuildContext
from layersim.blocks.fp8 import unquantised
from layersim.blocks.model import BLOCKS, Model
from layersim.blocks.norm import AddNorm, norms_around
from layersim.ops.batch import Batch, DecodeBatch, Layout
from layersim.spec.engines import graph_tokens
from layersim.spec.request.workload import Piece

MTP = "mtp"
"""The name of the MTP layer's own block. Its attention is `mtp.attention`, and so on."""


class Gathering(Block):
    """A block that reads the result of an all-gather."""

    _whole: Tensor | None = None

    def all_gather(self, x: Tensor, width: int) -> Tensor:
        """One rank cannot compute the other ranks' columns, so random values of the whole width stand in."""
        if (tp := self.context.rank.parallelism.tp) == 1:
            return x
        self.ops.all_gather(x, tp)
        if self._whole is None or len(self._whole) < len(x):
            self._whole = self.context.empty(len(x), width)
            if not x.is_meta:
                self._whole.normal_(generator=torch.Generator(x.device).manual_seed(self.context.values.seed))
        return self._whole.narrow(0, 0, len(x))


class SamplingHead(Gathering):
    def forward(self, x: Tensor, weight: Tensor, *draft: bool) -> Tensor:
        """Samples a token for each row, and returns the logits."""
        logits = self.all_gather(self.ops.linear(x, weight), len(weight) * self.context.rank.parallelism.tp)
        self.ops.sample(logits, *draft)
        return logits


class Drafter(Gathering):
    """The MTP layer. It shares the model's embedding and head."""

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context, MTP, feeds="plain")
        config = context.config
        specs = {f"{MTP}.{name}": config.blocks[name] for name in config.mtp_layer()}
        blocks = [BLOCKS[spec.type](context, name, spec) for name, spec in specs.items()]
        self.scales = context.parameter(2, config.hidden)
        ranks = context.rank.parallelism.tp if config.split_mtp else 1
        self.fc = context.parameter(-(-config.hidden // ranks), 2 * config.hidden)
        self.blocks, self.first_norm = nn.ModuleList(blocks), AddNorm(context, MTP, blocks[0].reads)
        self.norms = nn.ModuleList(norms_around(context, blocks, "plain"))

    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        self.scales.fill_(0 if self.context.config.norm.zero_centered else 1)

    def forward(self, embedded: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        ops, config = self.ops, self.context.config
        inputs = zip((self.all_reduce(embedded), hidden), self.scales, strict=True)
        normed = (ops.norm(x, None, scale, config.norm.eps, config.norm.zero_centered)[0] for x, scale in inputs)
        x = ops.linear(ops.join(*normed), self.fc)
        x, residual = self.first_norm.normed(self.all_gather(x, config.hidden) if config.split_mtp else x)
        for block, norm in zip(self.blocks, self.norms, strict=True):
            x, residual = norm(block(x, batch), residual)
        return unquantised(x)


class DecodingModel(Model):
    """Its `seqlens` are contexts, which include the token that is being decoded but not its drafts."""

    def __init__(self, context: BuildContext, block_names: tuple[str, ...], drafts: int = 0) -> None:
        super().__init__(context, block_names)
        self.drafts, self.sampler = drafts, SamplingHead(context, self.head.name)
        self.drafter = Drafter(context) if drafts else None

    def layout(self, seqlens: tuple[int, ...]) -> Layout:
        return decode_layout(seqlens, self.drafts)

    def batches(self, seqlens: tuple[int, ...], chunk: int | None, layout: Layout) -> list[Batch]:
        return [self._padded([length - 1 for length in seqlens], 1 + self.drafts, layout)]

    def _padded(self, prefixes: list[int], width: int, layout: Layout) -> DecodeBatch:
        padding = graph_tokens(len(prefixes) * width, 1 + self.drafts) // width - len(prefixes)
        pieces = tuple(Piece(sequence, prefix, width) for sequence, prefix in enumerate(prefixes))
        return DecodeBatch(pieces, layout, self.context.device, padding)

    def forward(self, ids: Tensor, batch: Batch) -> Tensor:
        """The logits of every token but the padding."""
        assert isinstance(batch, DecodeBatch)
        hidden = self.hidden(self.embedding.ops.step_inputs(ids), batch)
        rows = hidden.narrow(0, 0, batch.real_tokens) if self.drafts else self.head.ops.last_tokens(hidden, batch)
        logits = self.sampler(rows, self.head.weight)
        for own in batch.memo("drafter", lambda: self._draft_batches(batch)):
            hidden = self._draft(ids.narrow(0, 0, own.tokens), hidden.narrow(0, 0, own.tokens), own)
        return logits

    def _draft_batches(self, batch: DecodeBatch) -> list[DecodeBatch]:
        """The drafter runs on all the step's tokens, and then once more for each further draft."""
        ends = batch.kv_lengths[: batch.sequences]
        later = (self._padded([end + done for end in ends], 1, batch.layout) for done in range(self.drafts - 1))
        return [batch, *later] if self.drafts else []

    def _draft(self, ids: Tensor, hidden: Tensor, batch: DecodeBatch) -> Tensor:
        """It reads the step's own tokens. Those that random weights sample would all be alike, and route alike."""
        assert self.drafter is not None
        hidden = self.drafter(self.embedding(self.embedding.ops.step_inputs(ids)), hidden, batch)
        self.sampler(self.head.ops.last_tokens(hidden, batch), self.head.weight, True)
        return hidden


def decode_layout(contexts: tuple[int, ...], drafts: int) -> Layout:
    """Leaves room for the drafts that the step verifies, and for those that it makes."""
    return Layout(tuple(context + 2 * drafts for context in contexts), drafts=drafts)
