"""A pipeline's `sampling`."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import pydantic

from feedline_server.core.definition import Fraction, build, definition

# A column of flags has the classes "True" and "False", which YAML does not take for text.
_ClassName = Annotated[str, pydantic.BeforeValidator(lambda name: str(name) if isinstance(name, bool) else name)]


@definition
class Sampling:
    """How often each sample comes in a shuffled epoch, which stays as long as there are samples.

    Attributes:
        balance: Give each class of the label an equal share; or each value of the field with this name.
        strength: How far the shares are evened out. A class of `n` samples has the share `n ** (1 - strength)`.
        class_weights: Multiply the shares of some classes, by name.
        weights: The field that has each sample's weight. With `balance`, weights divide up their class's share.
    """

    _: KW_ONLY
    balance: bool | str = False
    strength: Fraction = 1.0
    class_weights: Mapping[_ClassName, Annotated[float, pydantic.Field(ge=0)]] | None = None
    weights: str | None = None

    def __post_init__(self) -> None:
        if not self.balance and (self.strength != 1 or self.class_weights is not None):
            raise ValueError("strength and class_weights need `balance: true`, or `balance:` with a field's name")
        if not self.balance and self.weights is None:
            raise ValueError("give `balance: true`, or the name of a field under `weights`")


def _parse(value: object) -> Sampling:
    if isinstance(value, Sampling | Mapping):
        return build(Sampling, value)
    if not isinstance(value, str) or value != "balanced":
        raise ValueError(f"expected balanced, or options such as {{weights: FIELD}}, not {value!r}")
    return Sampling(balance=True)


AnySampling = Annotated[Sampling | Literal["balanced"] | Mapping[str, Any], pydantic.PlainValidator(_parse)]
