"""The GPUs that layersim knows, and the facts about each."""

import os
import re
from dataclasses import dataclass, replace

MIB, GIB = 2**20, 2**30
REFERENCE_CARD = "h200"
"""The card with the most stored samples."""
L2_SPEEDUP = 4
"""An upper bound on how much faster the L2 cache is than the card's memory."""


@dataclass(frozen=True)
class Platform:
    """The facts about a card that cannot be read from the device. A card that is not listed gets the defaults."""

    node_gpus: int = 8
    throttled_below_mhz: int = 0
    least_healthy_mhz: int = 0
    """The power limit alone does not take the clock below this."""
    projected: bool = False
    """Whether it has `REFERENCE_CARD`'s processor and kernels, so that that card's samples can fill its gaps."""


@dataclass(frozen=True)
class Card:
    """Every store file records these fields, so a new fact belongs in `Platform`."""

    key: str
    name: str
    generation: int = 0
    """The major compute capability."""
    memory_bytes: int = 0
    peak_flops: float = 0.0
    """Dense bf16, per second."""
    peak_bytes: float = 0.0
    """Memory bandwidth, per second."""
    l2_bytes: int = 0

    @property
    def is_cpu(self) -> bool:
        return self.key == "cpu"

    @property
    def platform(self) -> Platform:
        return platform_of(self.key)

    def is_throttled(self, clock_mhz: float | None) -> bool:
        return 0 < (clock_mhz or 0) < self.platform.throttled_below_mhz

    def why_unhealthy(self, clock_mhz: float | None) -> str | None:
        if not clock_mhz or clock_mhz >= self.platform.least_healthy_mhz:
            return None
        return (
            f"the card ran at {clock_mhz:,.0f} MHz, far below what its power limit explains, so its times do not "
            f"stand for an {self.key.upper()}; check its cooling and clock settings with `nvidia-smi -q -d PERFORMANCE`"
        )

    def roofline_ms(self, flops: float, moved_bytes: float, cached: bool = False) -> float:
        """With `cached`, the bytes that fit in the L2 cache move at its speed, and not at the memory's."""
        spared = cached * min(moved_bytes, self.l2_bytes) * (1 - 1 / L2_SPEEDUP)
        return max(flops / self.peak_flops, (moved_bytes - spared) / self.peak_bytes) * 1e3


CPU = Card("cpu", "this CPU", memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
# The SXM parts: peaks from NVIDIA's datasheets, memory as nvidia-smi reports it.
# Their full clock is 1,980 MHz. Under large GEMMs, the power limit alone can take a healthy card down to 1,190.
_H200 = Platform(node_gpus=8, throttled_below_mhz=1920, least_healthy_mhz=1100)
_LIKE_H200 = replace(_H200, projected=True)
_LISTED = (
    (Card("h100", "NVIDIA H100 80GB HBM3", 9, 81_559 * MIB, 989e12, 3.35e12, 50 * MIB), _LIKE_H200),
    (Card("h200", "NVIDIA H200", 9, 143_771 * MIB, 989e12, 4.8e12, 50 * MIB), _H200),
)
CARDS = {card.key: card for card, _ in _LISTED}


def platform_of(key: str) -> Platform:
    return next((platform for card, platform in _LISTED if card.key == key), Platform())


def card_key(name: str) -> str:
    """Returns `h200` for NVIDIA H200. PCIe and NVL parts have other clocks and links, so they get their own keys."""
    known = next((card.key for card in CARDS.values() if card.name.lower() == name.lower()), None)
    key = re.sub(r"[^a-z0-9]+", "-", name.lower().removeprefix("nvidia")).strip("-")
    # A card that calls itself just "NVIDIA H100" is not the SXM part.
    return known or (f"nvidia-{key}" if key in CARDS else key)
