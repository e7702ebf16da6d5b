"""Measures the user's own link table."""

from datetime import UTC, datetime
from pathlib import Path

from layersim.estimate import own_links
from layersim.measure.ranks.group import Rendezvous, library_for
from layersim.measure.ranks.links import group_sizes, measure_links
from layersim.measure.ranks.team import Team
from layersim.measure.workers.worker import SHARED, Progress
from layersim.spec.cards import Card
from layersim.spec.io.own_files import LINK_TABLE


def calibrate_links(card: Card, team: Team, folder: Path, timeout_s: float, progress: Progress) -> Path:
    """Each message size gets the time of the slowest rank. The table is saved on every node."""
    LINK_TABLE.check(own_links.path_of(card.key, folder))
    rendezvous = Rendezvous(team.launch, team.new_name(), timeout_s)
    own = SHARED.call(measure_links, card, rendezvous, timeout_s=timeout_s, progress=progress)
    nodes, times = zip(*team.gather((team.launch.node, own), progress), strict=True)

    def curve(ranks: int, collective: str) -> list[tuple[float, float]]:
        keys = (key for key in times[0] if key[:2] == (ranks, collective))
        return [(key[2], max(each[key] for each in times[:ranks])) for key in keys]

    now = team.from_leader(lambda: datetime.now(UTC).isoformat(timespec="seconds"), progress)
    groups = [
        own_links.Group(
            ranks=ranks,
            nodes=len(set(nodes[:ranks])),
            library=library_for(card),
            measured_at=now,
            curves={collective: curve(ranks, collective) for collective in own_links.COLLECTIVES},
        )
        for ranks in group_sizes(team.size)
    ]
    return own_links.save(card.key, groups, folder)
