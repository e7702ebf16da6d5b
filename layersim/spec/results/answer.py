"""How the commands' answers become JSON."""

from dataclasses import is_dataclass
from typing import Any

SCHEMA = 1


class Answer:
    """The base of each dataclass that a command prints with `--json`."""

    schema = SCHEMA

    def json_keys(self) -> tuple[str, ...]:
        """The properties and fields that the JSON begins with. The remaining fields follow them."""
        return ()

    def to_dict(self) -> dict[str, Any]:
        return plain({key: getattr(self, key) for key in ("schema", *self.json_keys())} | vars(self))


def plain(value: Any) -> Any:
    """Converts dataclasses and tuples to the dictionaries and lists that `json.loads` would return."""
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple | list) else value
