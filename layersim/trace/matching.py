"""Find the idioms among the operators that a trace recorded on the host."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

from layersim.trace.idioms import CASTS, IDIOMS, SLICED_MUL, SYNONYMS, VIEWS
from layersim.trace.timeline import RUNNING_NODE, Record, enclosing

_ATEN = "aten::"
_CHECKPOINT = "CheckpointFunction"
_WORD = re.compile(r"[A-Za-z]\w*")
_OTHER = "-"
_OPS = dict.fromkeys(idiom.op for idiom in IDIOMS)
_WORDS = {word for idiom in IDIOMS for word in _WORD.findall(idiom.pattern)} | {op.upper() for op in _OPS}
# One character for each operator lets `re` do the matching, with a match's positions as the operators' indices.
_LETTERS = {word: chr(0x100 + index) for index, word in enumerate(sorted(_WORDS - {"plain"}))}
_CLAIMED = {_LETTERS[op.upper()]: op for op in _OPS}


def _compiled(pattern: str) -> re.Pattern[str]:
    classes = {
        "mul": f"[{_LETTERS['mul']}{_LETTERS[SLICED_MUL]}]",
        "plain": f"[^{_LETTERS['linear']}{''.join(_CLAIMED)}]",
    }
    grouped = re.sub(r"\((?!\?)", "(?:", pattern).replace("[", "(").replace("]", ")")
    return re.compile(_WORD.sub(lambda word: classes.get(word[0]) or _LETTERS[word[0]], grouped), re.VERBOSE)


_PATTERNS = [(_LETTERS[idiom.op.upper()], _compiled(idiom.pattern)) for idiom in IDIOMS]


def find_idioms(scopes: list[Record]) -> dict[int, str]:
    """The op of each outermost operator that is part of an idiom, by the `id` of its scope. `scopes` are `in_order`."""
    return {
        id(scope): op
        for stream in _sequences(scopes)
        for scope, op in zip(stream, match([scope["name"] for scope in stream]), strict=True)
        if op
    }


def match(names: list[str]) -> list[str | None]:
    """The op of each of these consecutive operators."""
    words = list(map(_word, names))
    places = [index for index, word in enumerate(words) if word not in VIEWS and word not in CASTS]
    letters = [
        _LETTERS.get(SLICED_MUL if words[at - 1 : at + 1] == ["slice", "mul"] else words[at], _OTHER) for at in places
    ]
    for claimed, pattern in _PATTERNS:
        for found in pattern.finditer("".join(letters)):
            for start, stop in map(found.span, range(1, pattern.groups + 1)):
                letters[start:stop] = claimed * (stop - start)

    ops: list[str | None] = []
    before = None
    for at, letter in zip(places, letters, strict=True):
        op = _CLAIMED.get(letter)
        ops += [*_between(before, words[len(ops) : at], op), op]
        before = op
    return [*ops, *_between(before, words[len(ops) :], None)]


@lru_cache(maxsize=4096)
def _word(name: str) -> str:
    spelt = name.removeprefix(_ATEN).removesuffix("_") if name.startswith(_ATEN) else _OTHER
    return next((word for word, others in SYNONYMS.items() if re.search(others, name)), spelt)


def _between(before: str | None, words: list[str], after: str | None) -> Iterator[str | None]:
    """Assigns the views and casts between two ops: the first casts its result, and the second lays out its inputs."""
    if before in (after, "attention"):
        # Attention puts the heads first, and copies its result back into the layout of its input.
        yield from [before] * len(words)
        return
    casts = next((index for index, word in enumerate(words) if word not in CASTS), len(words))
    if before is None:
        casts = 0
    elif after and casts == len(words):
        casts = max(casts - 1, 0)
    yield from [before] * casts
    started = False
    for word in words[casts:]:
        # The views that split a projection into heads may be of a tensor that the next op never reads.
        started = started or word not in ("view", "transpose")
        yield after if started else None


def _sequences(scopes: list[Record]) -> Iterable[list[Record]]:
    """Groups the operators that ran one after another on a thread, or inside one custom operator or backward node."""
    streams: dict[object, list[Record]] = defaultdict(list)
    inside: dict[int, tuple[object, bool] | None] = {}
    for scope, outer in zip(scopes, enclosing(scopes, scopes), strict=True):
        name = scope["name"]
        place = inside.get(id(outer)) if outer else (scope["tid"], False)
        if place is None:
            continue
        if name == _CHECKPOINT or not ("sequence" in scope or "::" in name):
            # Modules, annotations and checkpoints may begin and end in the middle of an idiom.
            inside[id(scope)] = place
            continue
        stream, in_backward = place
        # In a backward pass, only the forward ops that are run again have numbers.
        if "sequence" in scope or not in_backward:
            streams[stream].append(scope)
        if not name.startswith(_ATEN):
            inside[id(scope)] = id(scope), in_backward or name.startswith(RUNNING_NODE)
    return streams.values()
