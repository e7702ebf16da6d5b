"""The cards that are known only by their datasheets: those that are listed here, and those in users' YAML files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from layersim.spec.cards import CARDS, CPU, GIB, MIB, REFERENCE_CARD, Card, card_key
from layersim.spec.io.fields import Real, Spec, lower_case
from layersim.spec.io.files import read_yaml, validated

MOST_FP8_GAIN = 2.1
"""No card multiplies FP8 at more than twice its bf16 rate. Datasheets round both figures."""

_Tflops = Annotated[Real, Field(ge=1, le=100_000)]


class Datasheet(Spec):
    """The rates are dense, without sparsity. The bounds catch a figure in the wrong unit."""

    name: Annotated[str, Field(min_length=1, max_length=80, coerce_numbers_to_str=True)]
    """As `nvidia-smi` prints it, so that the card's own measurements can be found."""
    bf16_tflops: _Tflops
    fp8_tflops: _Tflops | None = None
    fp4_tflops: _Tflops | None = None
    memory_gb_s: Annotated[Real, Field(ge=30, le=100_000)]
    memory_gib: Annotated[Real, Field(ge=2, le=2_000)]
    l2_mib: Annotated[Real, Field(ge=0, le=1_000)] | None = None
    link_gb_s: Annotated[Real, Field(ge=1, le=10_000)] | None = None
    """The rate at which one card sends to the others in its node, in one direction."""

    def _problems(self) -> Iterator[str]:
        if self.fp8_tflops and not self.bf16_tflops <= self.fp8_tflops <= MOST_FP8_GAIN * self.bf16_tflops:
            yield (
                f"fp8_tflops {self.fp8_tflops:g} is not between one and two times bf16_tflops {self.bf16_tflops:g}; "
                "give both without sparsity and with fp32 accumulation"
            )


@dataclass(frozen=True, kw_only=True)
class ProjectedCard(Card):
    """A card whose times are scaled from `REFERENCE_CARD`'s. It is never stored.

    It has that card's `generation`, so it gets that card's backends. They stand for whatever the engine runs on it.
    """

    fp8_flops: float
    """It is 0 if the card lacks FP8."""
    has_fp4: bool
    link_bytes: float
    """It is 0 if the rate is not known."""

    @property
    def device_key(self) -> str:
        """The key under which runs on the real card are stored."""
        return card_key(self.name)

    def no_comparison(self, what: str) -> str:
        return (
            f"{self.name} is projected from the {REFERENCE_CARD.upper()}, whose kernels stand for whatever the engine "
            f"runs there, so it cannot compare backends or give {what}; use --gpu {REFERENCE_CARD}, "
            "or run `layersim calibrate` on that card"
        )


def _card(
    key: str, name: str, bf16: float, fp8: float, has_fp4: bool, gb_s: float, gib: float, l2_mib: float, link: float
) -> ProjectedCard:
    sizes = CARDS[REFERENCE_CARD].generation, round(gib * GIB), bf16 * 1e12, gb_s * 1e9, round(l2_mib * MIB)
    return ProjectedCard(key, name, *sizes, fp8_flops=fp8 * 1e12, has_fp4=has_fp4, link_bytes=link * 1e9)


# layersim/estimate/data/ratios/SOURCES.md gives the origin of these figures.
_LISTED = (
    _card("b200", "NVIDIA B200", 2250, 4500, True, 7700, 178, 126, 900),
    _card("a100", "NVIDIA A100-SXM4-80GB", 312, 0, False, 2039, 80, 40, 300),
    _card("l40s", "NVIDIA L40S", 362, 733, False, 864, 45, 96, 32),
    _card("rtx-pro-6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition", 468, 936, True, 1792, 95.6, 128, 64),
)
PROJECTED = {card.key: card for card in _LISTED}
USUAL_NETWORK_GB_S = 50
"""One network card of 400 Gb/s for each GPU."""
_OTHER_NETWORKS_GB_S = {"b200": 100, "a100": 25}
_BY_EITHER_KEY = {key: card for card in _LISTED for key in (card.key, card.device_key)}
_loaded: dict[str, ProjectedCard] = {}
"""The cards of the files that were read. Results and link tables know a card only by its key."""


def projected_card(key: str) -> ProjectedCard | None:
    """Finds a listed card by its key or its device's, or else a card whose file was read."""
    return _BY_EITHER_KEY.get(key) or _loaded.get(key)


def network_bytes_per_s(key: str) -> float:
    """The rate at which each GPU is assumed to send to other nodes, in one direction."""
    card = projected_card(key)
    return 1e9 * _OTHER_NETWORKS_GB_S.get(card.key if card else key, USUAL_NETWORK_GB_S)


def is_file_name(gpu: str) -> bool:
    return gpu.lower().endswith((".yaml", ".yml")) or os.sep in gpu


def load_card(path: str | os.PathLike[str]) -> ProjectedCard:
    """Different figures under one name get different keys, such as `thor` and `thor-2`."""
    path = Path(os.path.expanduser(path))
    data: Any = read_yaml(path)
    if isinstance(data, dict) and "name" not in map(lower_case, data):
        data = {"name": path.stem, **data}
    sheet = validated(Datasheet, data, str(path))
    rates = sheet.bf16_tflops, sheet.fp8_tflops or 0, bool(sheet.fp4_tflops), sheet.memory_gb_s
    sizes, stem = (sheet.memory_gib, sheet.l2_mib or 0, sheet.link_gb_s or 0), card_key(sheet.name) or "card"
    keys = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    cards = (_card(key, sheet.name.strip(), *rates, *sizes) for key in keys if key not in (*CARDS, CPU.key))
    card = next(card for card in cards if projected_card(card.key) in (None, card))
    _loaded[card.key] = card
    return card
