"""Which experts vLLM has tuned tiles for, so that an estimate can tell without vLLM.

The sizes are read from the names of the files in vLLM 0.26's `model_executor/layers/fused_moe/configs` (Apache-2.0).
"""

from layersim.spec.calls import Shape
from layersim.spec.cards import Card
from layersim.spec.models.precision import BLOCK

VERSION = "0.26."
DEFAULT_TILES = "vllm's experts use default tiles: no {}"
FP8_TILES = "fp8_w8a8"
BF16, FP8, BLOCKS = "", f",dtype={FP8_TILES}", f",dtype={FP8_TILES},block_shape=[{BLOCK},{BLOCK}]"
TUNED = {
    ("h100", BF16): "1x3072 8x1792 8x2048 8x3584 8x4096 8x7168 16x1344 16x1792 16x2688 32x1792 62x256 62x512 "
    "64x320 64x640 64x1280 64x1536 72x384 72x768 128x192 128x384 128x512 128x928 128x1856 "
    "128x2880 256x512 512x128 512x256 512x512",
    ("h100", FP8): "8x2048 8x3584 8x4096 8x7168 8x8192 8x14336 16x800 16x3200 16x6400 64x320 64x640 64x1280 "
    "64x2560 64x8960 128x352 128x704 128x8960",
    ("h100", BLOCKS): "256x128 256x384 512x128 512x256",
    ("h200", BF16): "8x1792 8x2048 8x3584 8x4096 8x7168 8x14336 16x1024 16x2048 64x320 64x640 64x1280 64x2560 "
    "128x96 128x192 128x384 128x512 128x768 128x1024 512x64 512x128 512x256 512x512",
    ("h200", FP8): "8x1792 8x2048 8x3584 8x4096 8x7168 8x8192 8x14336 16x1024 16x2048 64x320 64x640 64x1280 "
    "64x2560 128x96 128x512 128x1024 128x1856 160x192",
    ("h200", BLOCKS): "8x2048 16x4096 32x2048 128x384 128x512 128x768 256x256 256x512 384x128",
}
"""A rank's experts x their width, by card and by the ending of the file's name."""


def untuned_note(shape: Shape, card: Card, version: str) -> str:
    """Empty if there is a tuned file, and for the cards and versions whose files are not listed."""
    ending = {None: BF16, 0: FP8, 1: BLOCKS}[dict(shape.dims).get("by_block")]
    held, width, tuned = shape["held"], shape["width"], TUNED.get((card.key, ending))
    if not tuned or not version.startswith(VERSION) or f"{held}x{width}" in tuned.split():
        return ""
    return DEFAULT_TILES.format(f"E={held},N={width},device_name={card.name.replace(' ', '_')}{ending}.json")
