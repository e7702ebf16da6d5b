"""The devices that results are about."""

import os
import re
from dataclasses import dataclass

GIB = 2**30
LEAST_HEALTHY_MHZ = 1200
"""For the listed cards, whose full clock is 1,980 MHz. The power limit alone has taken them to 1,290 at the lowest."""
THROTTLED_BELOW_MHZ = 1920
L2_SPEEDUP = 4
"""An upper bound on how much faster the L2 cache is than the card's memory."""


@dataclass(frozen=True)
class Card:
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

    def is_throttled(self, clock_mhz: float | None) -> bool:
        """False for a card whose full clock is not known."""
        return self.key in CARDS and 0 < (clock_mhz or 0) < THROTTLED_BELOW_MHZ

    def why_unhealthy(self, clock_mhz: float | None) -> str | None:
        if self.key not in CARDS or not clock_mhz or clock_mhz >= LEAST_HEALTHY_MHZ:
            return None
        return (
            f"the card ran at {clock_mhz:,.0f} MHz, far below what its power limit explains, so its times do not "
            f"stand for an {self.key.upper()}; check its cooling and clock settings with `nvidia-smi -q -d PERFORMANCE`"
        )

    def roofline_ms(self, flops: float, moved_bytes: float, cached: bool = False) -> float:
        """With `cached`, as much of the bytes as the L2 cache holds need not reach the card's memory."""
        spared = cached * min(moved_bytes, self.l2_bytes) * (1 - 1 / L2_SPEEDUP)
        return max(flops / self.peak_flops, (moved_bytes - spared) / self.peak_bytes) * 1e3


CPU = Card("cpu", "this CPU", memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
# The SXM parts: peaks from NVIDIA's datasheets, memory as nvidia-smi reports it.
CARDS = {
    card.key: card
    for card in (
        Card("h100", "NVIDIA H100 80GB HBM3", 9, 81_559 * 2**20, 989e12, 3.35e12, 50 * 2**20),
        Card("h200", "NVIDIA H200", 9, 143_771 * 2**20, 989e12, 4.8e12, 50 * 2**20),
    )
}


def card_key(name: str) -> str:
    """`h200` for NVIDIA H200. PCIe and NVL parts have other clocks and links, so they keep keys of their own."""
    known = next((card.key for card in CARDS.values() if card.name.lower() == name.lower()), None)
    key = re.sub(r"[^a-z0-9]+", "-", name.lower().removeprefix("nvidia")).strip("-")
    # A card that calls itself just "NVIDIA H100" is not the SXM part.
    return known or (f"nvidia-{key}" if key in CARDS else key)
