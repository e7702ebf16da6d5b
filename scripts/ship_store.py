"""Packs what `layersim calibrate --store DIR` measured into the package: `python scripts/ship_store.py DIR`.

The points join those already shipped. Delete the shipped file first to replace it. The summaries that estimates
read are then made anew. Without DIR, only that is done, as is needed after a change to an op's FLOPs or bytes.
"""

import gzip
import sys
from dataclasses import replace
from pathlib import Path

from layersim.estimate import store, store_format, summary
from layersim.estimate.estimator import Estimator
from layersim.estimate.records import Sample
from layersim.spec.cards import CARDS
from layersim.spec.io.folders import write_whole
from layersim.spec.request.options import MODES


def subject(sample: Sample) -> object:
    return (
        sample.series.op,
        sample.series.backend,
        sample.series.values,
        sample.series.dtype,
        sample.series.phase,
        sample.shape,
    )


def ship(folder: Path) -> None:
    for key, card in CARDS.items():
        new = store.read(key, folder, shipped=False)
        for warning in new.warnings:
            print(warning)
        if not new.points:
            continue
        fresh = {subject(sample) for point in new.points for sample in point.samples}
        old = store.read(key, store.SHIPPED, shipped=False).points
        # A step's own calls stay, because together they say what load it put on the card.
        kept = (replace(p, samples=tuple(s for s in p.samples if s.calls or subject(s) not in fresh)) for p in old)
        points = sorted([*kept, *new.points], key=lambda point: point.measured_at)
        for mode in MODES:
            if own := [point for point in points if point.mode == mode]:
                path = store.SHIPPED / f"{key}.{mode}.json.gz"
                write_whole(path, gzip.compress(store_format.dumps(card, own).encode(), mtime=0))
                print(f"{path.name}: {len(own)} points, {path.stat().st_size / 1e6:.2f} MB")


def summarise() -> None:
    for key in CARDS:
        contents = store.read(key, store.SHIPPED)
        for mode in MODES:
            path = store.SHIPPED / f"{key}.{mode}{summary.SUFFIX}"
            if contents.card and any(point.mode == mode for point in contents.points):
                write_whole(path, Estimator(contents.card, contents.points, mode).packed())
                print(f"{path.name}: {path.stat().st_size / 1e6:.2f} MB")
            else:
                path.unlink(missing_ok=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        ship(Path(sys.argv[1]))
    summarise()
