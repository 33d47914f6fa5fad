"""Finds a forward fault from the layers' outputs, or by taking branches out of the model."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import numpy as np

from ...core.expected import OUTPUT, Key, Results, layer_of
from ...core.precision import FLOAT64
from ...core.report import Place
from ...core.variant import Variant, changed
from ...explain.diagnosis import diagnose
from ...oracle.reading import read_results
from ..candidate import output_keys
from ..chain import step_of
from ..planter import Planter
from ..rows import OPS
from .backward import PASSING
from .calls import KnownCall, Watching
from .graph import Graph, below, common_layer
from .model import Case, Model, length

USUAL_EPS = (1e-5, 1e-6, 1e-3, 1e-4, 1e-8, 1e-12)
MOST_SINGLY = 8  # calls of one op that are tried one by one


@dataclass(frozen=True)
class Forward:
    model: Model
    signs: Sequence[Key]  # tensors that no backward fault further in could touch

    @property
    def graph(self) -> Graph:
        return self.model.graphs[0]

    def _owners(self, nodes: Sequence[Any]) -> list[str]:
        """Those that do arithmetic first."""
        steps = [node for node in nodes[::-1] if node.next_functions]
        steps.sort(key=lambda node: step_of(node) in PASSING)
        return [*dict.fromkeys(self.graph.owners[node] for node in steps)]

    def _between(
        self, marks: Mapping[str, Any], right: Mapping[str, bool]
    ) -> tuple[list[str], str]:
        """The layers after the last right mark and up to the first wrong one, and that one."""
        wrong = next((name for name in right if not right[name]), "")
        ends = marks[wrong] if wrong else [y.grad_fn for y in self.graph.outputs]
        cleared = set(below(n for name in takewhile(right.__getitem__, right) for n in marks[name]))
        return self._owners(below(ends, cleared)), wrong

    def by_outputs(self, right: Mapping[str, bool]) -> Place:
        layers, wrong = self._between(self.graph.ends, right)
        text = f"The first wrong output is that of {wrong}." if wrong else "Each output is right."
        return Place(layers or [wrong], "forward", text)

    def by_statistics(self, right: Mapping[str, bool]) -> Place:
        """A layer's running statistics show whether its input was right."""
        in_order = {name: right[name] for name in self.graph.starts if name in right}
        layers, wrong = self._between(self.graph.starts, in_order)
        text = f"The first wrong running statistics are those of {wrong}."
        return Place(
            layers or [wrong], "forward", text if wrong else "Each running statistic is right."
        )

    @cached_property
    def layers(self) -> dict[str, list[str]]:
        """Those with parameters, in the order of the forward."""
        layers: dict[str, list[str]] = {}
        for name in self.model.cases[0].example.parameters:
            layers.setdefault(layer_of(name) or name, []).append(name)
        order = [*dict.fromkeys(layer_of(name) or name for name in self.graph.leaves)]
        return {layer: layers[layer] for layer in order if layer in layers}

    def _alive_without(self, layer: str) -> set[str]:
        """The parameters that still reach the output when this layer gives only zeros."""
        own = self.graph.ends.get(layer) or [self.graph.leaves.get(n) for n in self.layers[layer]]
        nodes = set(below((y.grad_fn for y in self.graph.outputs), set(own)))
        return {name for name, node in self.graph.leaves.items() if node in nodes}

    def _inside_another(self, layer: str) -> bool:
        """Its weights are used by its parent, which never calls it, as in torch's attention."""
        parent = layer_of(layer)
        return (
            layer not in self.graph.starts
            and bool(parent)
            and parent in self.graph.starts
            and any(self.graph.starts[parent])
        )

    @cached_property
    def branches(self) -> dict[str, list[str]]:
        """Each layer that the signal can go round, with the layers that it alone carries."""
        source, found = next(iter(self.graph.leaves)), {}
        for layer in self.layers:
            # Not an embedding: without one the signal itself is gone, and a tied head with it.
            fed = any(self.graph.starts.get(layer, ())) or self._inside_another(layer)
            if fed and source in (alive := self._alive_without(layer)):
                found[layer] = [k for k, names in self.layers.items() if alive.isdisjoint(names)]
        return found

    def _fails_without(self, layers: Collection[str]) -> bool:
        case, names = self.model.cases[0], [n for layer in layers for n in self.layers[layer]]
        zeros = {name: np.zeros_like(case.example.inputs[name]) for name in names}
        example = replace(case.example, inputs=case.example.inputs | zeros)
        assert self.model.rerun
        yours, torchs = (
            self.model.rerun(example),
            replace(self.model.op, precision=FLOAT64).plain(example),
        )
        return any(
            not length(yours[key] - torchs[key]) * length(case.expected[key].value)
            <= case.noise(key) * length(torchs[key])
            for key in self.signs
        )

    def by_zeroing(self) -> Place | None:
        """None if the fault stays with every branch out of the way."""
        order = [*self.branches]
        if not (order and self.model.rerun) or self._fails_without(order):
            return None
        kept = bisect_left(range(len(order)), True, 1, key=lambda n: self._fails_without(order[n:]))
        branch = self.branches[order[kept - 1]] or [order[kept - 1]]
        text = f"With each residual branch zeroed it is right, until {branch[-1]} is put back."
        # A fault just before it, such as a norm's eps, may show only through this branch.
        layers = [*self.layers]
        before = layers[: layers.index(branch[0])][::-1]
        trunk = takewhile(lambda layer: layer not in self.branches, before) if kept > 1 else ()
        own = [common_layer(branch)] if common_layer(branch) else branch[::-1]
        # A parameter of the model itself stands for a layer here, and is none.
        names = (name * (name in self.graph.starts or "." in name) for name in (*own, *trunk))
        return Place([*dict.fromkeys(names)], "forward", text)

    def _slips(self, call: KnownCall) -> Iterator[Variant]:
        row = OPS[call.name]
        plant = Planter(replace(self.model.op, twin=row.twin, outputs=None), OUTPUT, call.example())
        yield from (bug for bug in row.bugs(plant) if isinstance(bug, Variant))
        for name, values in row.options.items():
            for value in USUAL_EPS if name == "eps" else values:
                if isinstance(value, (bool, str, float)) and value != call.options.get(
                    name, values[0]
                ):
                    kind: Any = "eps" if name == "eps" else "option"
                    yield plant.option(kind, f"{name} is {value!r}", name, lambda _, v=value: v)  # type: ignore[misc]
        if "scale" in row.options:
            yield plant.option("missing-term", "the scale is left out", "scale", lambda _: 1.0)

    def _predict(self, bug: Variant, numbers: Collection[int], case: Case, graph: Graph) -> Results:
        def instead(number: int, call: KnownCall) -> Any:
            ask: Any = changed(OPS[call.name], (bug,)).predict
            return ask(call.example())[OUTPUT].value if number in numbers else None

        outputs = self.model.op.forward(case.example, tracking=Watching(str, instead))[2]
        return read_results(dict(zip(output_keys(len(outputs)), outputs)))

    def explained(self, place: Place) -> Place:
        """By a known bug in every call of one op, or in a single call where the fault may lie."""
        calls, by_op = self.graph.calls, dict[str, list[int]]()
        for number, call in enumerate(calls):
            by_op.setdefault(call.name, []).append(number)
        for name, every in by_op.items():
            inside = [
                number
                for number in every
                if not place.layers
                or any(common_layer([calls[number].owner, k]) == k for k in place.layers)
            ]
            scopes = [every] * bool(inside) + [
                [n] for n in inside[: MOST_SINGLY * (len(every) > 1)]
            ]
            for numbers in scopes:
                for slip in self._slips(calls[numbers[0]]):
                    where = f"every {name}" if numbers[1:] else name
                    worded = replace(slip, text=f"in {where}, {slip.meaning('the output')}")
                    bug = self.model.bug(worded, partial(self._predict, slip, numbers))
                    if cause := diagnose(self.model.evidence, [bug]):
                        return Place([calls[numbers[0]].owner], "forward", place.text, cause)
        return place
