"""The engines that run a step: their launch overhead, their use of CUDA graphs, and their memory budget."""

from dataclasses import dataclass

from layersim.spec.cards import GIB, MIB, Card

GRAPH_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))
"""The numbers of tokens for which vLLM captures a CUDA graph."""
LARGEST_GRAPH = GRAPH_SIZES[-1]


def graph_tokens(tokens: int, multiple: int = 1) -> int:
    """The size that a decode step is padded to. With drafts, every size is rounded up to a `multiple`."""
    sizes = (-(-size // multiple) * multiple for size in GRAPH_SIZES)
    return next((size for size in sizes if tokens <= size <= LARGEST_GRAPH), tokens)


@dataclass(frozen=True)
class Engine:
    """docs/reference/host.md gives the origin of each figure."""

    name: str
    host_us: float
    """The host's time for each launch outside a CUDA graph."""
    quantised_host_us: float
    """The same in FP8 and MXFP4, where Python code prepares each quantiser and GEMM."""
    graph_tokens: int = 0
    """A prefill pass of at most this many tokens replays CUDA graphs around its attention and its scans."""
    graphs_any_prefill: bool = True
    """Whether a prefill also replays those graphs with MLA, `--cp` or `--expert-ranks`."""
    own_launches: int = 0
    """The engine's own launches in each pass, which prepare the inputs and sample the next tokens."""
    pause_launches: int = 0
    """Between two steps the GPU rests for as long as this many launches take, while the host schedules the next."""
    dense_launches: tuple[float, int] | None = None
    """For a dense model without block FP8, which is compiled whole: a launch's relative cost, and `own_launches`."""
    step_launches: tuple[float, float] = (0, 0)
    """The host's work for a decode step in a graph, as a number of launches: a fixed part, and one for each token."""
    dense_step_launches: tuple[float, float] | None = None
    """Replaces `step_launches` for a model that is compiled whole."""
    draft_launches: float = 0
    """The launches that each pass of the drafter adds, because it runs partly outside the graphs."""
    memory_share: float = 1.0
    reserved_bytes: float = GIB
    """The part of `memory_share` that the CUDA context, the libraries' workspaces and the graphs take."""
    activation_bytes: float = 0.0
    """The engine sets this much aside for activations, even if the step needs less."""
    mixed_steps: bool = True
    """Whether decoding sequences share a step with prompts. If not, the prompts go first and the others wait."""
    hybrid_pages: bool = False
    """Whether a hybrid model's KV pages grow until one holds a recurrent state."""
    fused_all_reduce: tuple[tuple[int, float], ...] = ()
    """For each TP, the bytes up to which an all-reduce is fused with the next norm."""

    def period_ms(self, busy_ms: float, host_ms: float) -> float:
        """The time between the starts of two steps. The GPU's busy share of that time sets its load."""
        return max(host_ms, busy_ms + self.pause_launches * self.host_us / 1e3)

    def decode_launches(self, tokens: float, drafts: int, dense: bool) -> float:
        fixed, each = self.dense_step_launches if dense and self.dense_step_launches else self.step_launches
        return fixed + each * tokens + drafts * self.draft_launches

    def budget_bytes(self, card: Card, activation_bytes: float) -> float:
        """The most that a rank's weights, caches and activations may take."""
        unused = max(0.0, self.activation_bytes - activation_bytes)
        return self.memory_share * card.memory_bytes - self.reserved_bytes - unused


ENGINES = {
    "vllm": Engine(
        "vLLM",
        host_us=71,
        quantised_host_us=114,
        graph_tokens=512,
        own_launches=63,
        pause_launches=117,
        dense_launches=(0.69, 21),
        step_launches=(32, 0.42),
        dense_step_launches=(14, 0.3),
        draft_launches=26,
        memory_share=0.92,
        reserved_bytes=1.5 * GIB,
        hybrid_pages=True,
        fused_all_reduce=((2, 64 * MIB), (4, 2 * MIB), (8, MIB / 2)),
    ),
    "sglang": Engine(
        "SGLang",
        host_us=71,
        quantised_host_us=114,
        graph_tokens=8192,
        graphs_any_prefill=False,
        own_launches=63,
        pause_launches=117,
        step_launches=(32, 0.42),
        draft_launches=26,
        reserved_bytes=2 * GIB,
        activation_bytes=12 * GIB,
        mixed_steps=False,
    ),
    "pytorch": Engine("PyTorch", host_us=45, quantised_host_us=45),
}
