"""Once the short examples pass: the features that the code supports, and the sizes it affords."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, product
from typing import Any

from ..core.example import Choices
from ..core.profile import Profile
from ..engine.attempt import Attempt
from ..engine.check import Plan
from . import examples, long_sums
from .features import Feature
from .long_axes import SELDOM, LongAxes
from .posing import Posed


@dataclass(frozen=True)
class Planner:
    posed: Posed
    features: list[Feature]
    tried: Callable[[Choices], Attempt]
    cost: Callable[[Choices], float]
    averaged: int  # in half precision, how many examples to test for a bias

    def _trials(self, feature: Feature, gate: tuple[str, ...]) -> Iterator[Attempt]:
        posed = self.posed
        choices = [examples.unequal(posed, backwards) for backwards in (False, True)]
        if feature.cause == "rank":  # a forward often suits another rank by accident, in part
            choices += [examples.tiny(posed, (axis, 35)) for axis in posed.free]
            choices += [choices[0] | option for option in examples.alone(posed)]
        return (self.tried(chosen | {"form": form}) for chosen in choices for form in gate)

    def _supports(self, feature: Feature) -> bool | None:
        """None where torch itself does not."""
        applies = False
        for gate in feature.gates or [tuple(feature.forms)[:1]]:
            trials = self._trials(feature, gate)
            if (first := next(trials)).ran:
                applies, ran = True, (a for a in chain([first], trials) if a.ran)
                if not feature.gates or all(not a.limits and feature.shown_by(a) for a in ran):
                    return True
        return False if applies else None

    def plan(self, space: Any, profile: Profile) -> Plan:
        posed, long = self.posed, LongAxes(self.posed, profile, self.cost)
        support = {feature.name: self._supports(feature) for feature in self.features}
        forms = [form for f in self.features if support[f.name] for form in f.forms]
        any_option = {form for feature in posed.more_features for form in feature.forms}
        corners: list[Choices] = []
        for form in forms:
            roomy = examples.roomy(posed) | {"form": form}
            options = [] if form in any_option else examples.alone(posed)
            corners += [roomy | option for option in ({}, *options)]
            axis = posed.row.inputs[0].axes[-1]
            if posed.forms[form].hidden and axis in posed.free:  # whole blocks of -inf
                sizes = {long.longest(axis, 200), long.longest(axis)}
                corners += [examples.tiny(posed, (axis, n)) | {"form": form} for n in sorted(sizes)]
        for axis in posed.free if self.averaged else ():
            lengths = sorted({long.longest(axis, 100), long.longest(axis)})
            for kind, length in product(long_sums.KINDS, lengths):
                corners.append(examples.tiny(posed, (axis, length)) | {"kind": kind})
        # A kernel's window, or a total in half precision, may show only past the usual budget.
        for axis in posed.free if self.averaged or posed.more_features else ():
            if (length := long.longest(axis, budget=SELDOM)) > long.longest(axis):
                kinds = ["ordinary", *[*long_sums.ABSORBING][: 2 * bool(self.averaged)]]
                corners += [examples.tiny(posed, (axis, length)) | {"kind": kind} for kind in kinds]
        corners += examples.sizeable(posed, self.averaged)
        # Drawn examples have longer other axes than those whose cost is known.
        stretches = dict.fromkeys(
            s for s in space["stretch"] if s and long.affords(s[0][0], 8 * s[0][1])
        )
        wider = {"form": examples.seldom(forms, ""), "stretch": examples.seldom([*stretches], ())}
        limits = [name for name, supported in support.items() if supported is False]
        ranks = {f.name for f in self.features if f.cause == "rank" and support[f.name] is not None}
        if len(ranks) > 1 and ranks <= {*limits}:
            limits = ["other numbers of axes", *(name for name in limits if name not in ranks)]

        def covered() -> list[str]:
            largest = dict.fromkeys(posed.free, max(posed.row.short)) | long.reached
            largest |= {axis: max(given) for axis, given in posed.sizes.items()}
            inputs = (item for item in posed.row.inputs if item.name not in posed.weights)
            shapes = ", ".join(f"({','.join(item.axes)})" for item in inputs)
            sizes = ", ".join(f"{axis} to {size:,}" for axis, size in largest.items())
            supported = (name for name in support if support[name] and name not in refused)
            return [shapes + f" with {sizes}" * bool(sizes), *sorted(supported)]

        def tried(choices: Choices) -> Attempt | None:
            attempt = long.tried(self.tried, choices)
            refused.update(attempt.limits if attempt else ())
            return attempt

        refused: set[str] = set()
        return Plan([*long.corners(), *corners], {**space, **wider}, covered, limits, tried)
