"""What both sides are given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from scratchnet.ops import Array

# What Hypothesis chose: sizes, options, a kind of numbers and a seed to fill the arrays from.
Choices = Mapping[str, Any]


def kind_of(choices: Choices) -> str:
    return str(choices.get("kind", "ordinary"))


def is_ordinary(choices: Choices) -> bool:
    return kind_of(choices) == "ordinary"


@dataclass(frozen=True)
class Example:
    """In torch's layout."""

    inputs: dict[str, Array]  # an op's inputs, or the parameters at the start of a run
    options: dict[str, Any]  # an op's options, or hyperparameters
    # What each step is fed: an op's upstream gradients, an optimiser's gradients, or (*xs, y).
    batches: Sequence[Sequence[Array]] = ()
    choices: Choices = field(default_factory=dict)
    # Names, by the part that they play.
    passed: Sequence[str] = ()  # options that the candidate takes
    learns: Sequence[str] = ()  # inputs that get a gradient
    parameters: Sequence[str] = ()  # laid out as parameters, not as data
    updated: Sequence[str] = ()  # options that a forward updates in place
    integers: Sequence[str] = ()  # handed over as int64, not as floats
    classes: int = 0  # of the labels, if there are any
    drop_rate: float | None = None  # the share of the output that the candidate zeroes at random
    view: str = ""  # how the arrays lie in memory, such as "columns"
    rates: Sequence[float] = ()  # by step, where the candidate is told the rate
    spellings: dict[str, list[str]] = field(default_factory=dict)  # the candidate's, of options
    aliases: dict[str, str] = field(default_factory=dict)  # other names of tied parameters
    # Where a batch's inputs come in a tuple of their own, as many blanks. In a dict, its keys.
    packing: Sequence[str] = ()
    planned: int = 0  # the steps of the whole run, if these batches are only its first
    # For torch code alone.
    manner: Sequence[str] = ()  # how it is called, such as with a second backward
    meanwhile: Sequence["Example"] = ()  # other calls, between its forward and its backward
    output_dtypes: Sequence[str] = ()  # each empty where it is that of the inputs

    @property
    def size(self) -> int:
        return sum(array.size for array in self.inputs.values())

    @property
    def ordinary(self) -> bool:
        return is_ordinary(self.choices)

    @property
    def upstream(self) -> Sequence[Array]:
        return self.batches[0]

    @property
    def keywords(self) -> dict[str, Any]:
        """The options, as the candidate takes them."""
        keywords: dict[str, Any] = {}
        for name in self.passed:
            words, value = self.spellings.get(name, [name]), self.options.get(name)
            keywords |= zip(words, value if words[1:] else [value])  # type: ignore[arg-type]
        return keywords
