"""The pydantic types that users' files share. Keys and names ignore letter case, and numbers may be written `8k`."""

from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from layersim.spec.errors import known_word, unknown
from layersim.spec.io.counts import real_number, shown, whole_number


def lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def lower_case_keys(data: Any) -> Any:
    if not isinstance(data, Mapping):
        return data
    folded: dict[Any, Any] = {}
    for key, value in data.items():
        if lower_case(key) in folded:
            raise ValueError(f"duplicate key {shown(key)}; letter case is ignored")
        folded[lower_case(key)] = value
    return folded


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def lower_case_type(data: Any) -> Any:
    """Pydantic picks a union's member by its `type` before that member's validators can lower the case."""
    data = lower_case_keys(data)
    return {**data, "type": lower_case(data["type"])} if isinstance(data, dict) and "type" in data else data


def one_of(kind: str, choices: Collection[str]) -> BeforeValidator:
    return BeforeValidator(lambda value: known_word(value, kind, choices))


ANY_CASE = BeforeValidator(lower_case)
ANY_CASE_KEYS = BeforeValidator(lower_case_keys)
ONE_OR_MORE = BeforeValidator(as_list)

Count = Annotated[int, BeforeValidator(whole_number)]
Size = Annotated[Count, Field(gt=0, le=2**20)]
SmallSize = Annotated[Count, Field(gt=0, le=2**12)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(real_number)]
Factor = Annotated[Real, Field(ge=1e-6, le=1e6)]
Name = Annotated[str, ANY_CASE]
Text = Annotated[str, BeforeValidator(lambda value: "" if value is None else value)]


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        data, known = lower_case_keys(data), cls.key_names()
        if cls.model_config["extra"] == "forbid" and (stray := [key for key in data if key not in known]):
            raise unknown("key", str(stray[0]), known)
        return cls._prepared(data)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if problem := next(self._problems(), None):
            raise ValueError(problem)
        return self

    @classmethod
    def key_names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def _prepared(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Runs before validation, for example to fill in a key whose default is another key's value."""
        return data

    def _problems(self) -> Iterator[str]:
        """Yields a message for each broken rule that involves several fields."""
        yield from ()
