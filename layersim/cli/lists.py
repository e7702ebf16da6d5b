"""The lists of values that `compare` takes, and that `run` refuses."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from typer import Context, Option
from typer.core import TyperCommand

from layersim.cli import options as o
from layersim.spec.errors import LayersimError, listing

_SWITCH = {**dict.fromkeys(("off", "false", "no", "0"), False), **dict.fromkeys(("on", "true", "yes", "1"), True)}


def _names_or_file(text: str) -> list[str]:
    return [text] if os.path.isfile(os.path.expanduser(text)) else o.listed(text)


SPLITTERS = {
    **dict.fromkeys(("dtype", "mixer", "ssd_chunk", "gates", "routing", "kv_dtype", "draft", "accepted"), o.listed),
    **dict.fromkeys(("freeze", "all2all", "checkpoint_policy"), o.listed),
    **dict.fromkeys(("preset", "gpu"), _names_or_file),
    **dict.fromkeys(("prefix", "input", "output", "requests"), o.listed_lengths),
    **dict.fromkeys(("concurrency", "rate", "host_us"), o.listed_loads),
    **dict.fromkeys(("dp", "pp", "cp", "expert_ranks"), o.listed_loads),
}
"""The options that take a list, each with the function that splits it."""


def option_lists(options: Mapping[str, Any]) -> dict[str, list[str]]:
    """The values of each option that takes a list and was given."""
    return {name: split(str(options[name])) for name, split in SPLITTERS.items() if options[name] is not None}


class CommandWithEpList(TyperCommand):
    """Reads `--ep=off,on` as `--ep off,on`, because a flag cannot be given a value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--ep=") else [arg])]
        return super().parse_args(ctx, words)


def _allow_ep_list(context: Context, given: bool) -> bool:
    """`--ep` is a flag, so a list that follows it arrives as an extra argument."""
    context.allow_extra_args = given
    return given


def _ep_option(text: str) -> Any:
    return Option("--ep", callback=_allow_ep_list, help=text, rich_help_panel=o.WORKLOAD)


Ep = Annotated[bool, _ep_option("Spread whole experts over the ranks.")]
EpList = Annotated[bool, _ep_option("Spread whole experts over the ranks. --ep off,on compares both.")]


def model_and_ep(words: Sequence[str], ep: bool) -> tuple[str, list[bool]]:
    """Tells the model from the values of `--ep`, which may stand before it or after it."""
    if len(words) == 1:
        if ep and "," in words[0] and _switches(words[0]):
            raise LayersimError("the model is missing; `layersim models` lists them")
        return words[0], [ep]
    for model, text in (words, words[::-1]) if len(words) == 2 else ():
        if values := _switches(text):
            return model, values
    raise LayersimError(f"give one model, not {listing(map(repr, words), 'and')}; --ep stands alone, or takes off,on")


def _switches(text: str) -> list[bool]:
    words = o.listed(text.lower())
    return [_SWITCH[word] for word in words] if all(word in _SWITCH for word in words) else []


def refuse_lists(values: Mapping[str, Sequence[object]]) -> None:
    """Refuses an option that has several values. The keys are as the user types them, such as `--backend gdn`."""
    for words, own in values.items():
        if len(own) > 1:
            raise LayersimError(
                f"{words} has {len(own)} values, and `run` takes one; `layersim compare` takes the same options, "
                "and sets the values side by side"
            )
