"""What every kind of file is validated with: keys and names ignore letter case, and numbers may be written `8k`."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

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


def tagged(data: Any) -> Any:
    """Pydantic reads the tag of a union before any validator of its members runs."""
    data = lower_case_keys(data)
    return {**data, "type": lower_case(data["type"])} if isinstance(data, dict) and "type" in data else data


Count = Annotated[int, BeforeValidator(whole_number)]
Size = Annotated[Count, Field(gt=0, le=2**20)]
SmallSize = Annotated[Count, Field(gt=0, le=2**12)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(real_number)]
Factor = Annotated[Real, Field(ge=1e-6, le=1e6)]
Name = Annotated[str, BeforeValidator(lower_case)]
Text = Annotated[str, BeforeValidator(lambda value: "" if value is None else value)]


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, data: Any) -> Any:
        return cls._with_defaults(lower_case_keys(data)) if isinstance(data, Mapping) else data

    @classmethod
    def _with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Fill in the keys whose default is another key's value."""
        return data
