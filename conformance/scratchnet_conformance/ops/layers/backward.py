"""A backward fault lies between the last layer whose gradients are right and the first wrong."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...core.arrays import to_torch
from ...core.expected import Key, Results, layer_of
from ...core.report import Cause, Place
from ...core.variant import Variant, changed
from ...explain.diagnosis import ENOUGH, INAPPLICABLE, diagnose
from .. import bugs, chain
from ..chain import PLUMBING, step_of
from ..planter import Planter
from ..posing import Posed
from ..rows import OPS
from .graph import Graph, children
from .model import Case, Model, length

MOST_SINGLY = 60  # edges that are tried one by one; beyond that only those of a kind together
MOST_CALLS = 6
NEIGHBOURS = 12  # earlier tensors, which tell a fault in a branch from one in the stream beside it
# Their backward only hands the gradient on, or about.
PASSING = (
    *PLUMBING,
    "add",
    "t",
    "transpose",
    "permute",
    "cat",
    "stack",
    "split",
    "select",
    "slice",
)
SPOKEN = dict.fromkeys(("mm", "addmm", "bmm"), "a matrix product")
SPOKEN |= {"maxpool2dwithindices": "max-pooling", "add": "a sum of two paths"}
PLAIN = ("mm", "addmm", "relu")  # the known bugs cover what goes wrong with these


@dataclass(frozen=True)
class Backward:
    model: Model
    first: str  # the first wrong gradient, going backwards

    @property
    def graph(self) -> Graph:
        return self.model.graphs[0]

    def _is_off(self, name: str) -> bool:
        return Key("backward", name) in self.model.off

    @cached_property
    def order(self) -> list[str]:
        return [n for n in self.graph.leaves if Key("backward", n) in self.model.cases[0].yours]

    @cached_property
    def own(self) -> list[str]:
        """The tensors of the first wrong layer."""
        layer = layer_of(self.first)
        return [name for name in self.order if layer and layer_of(name) == layer] or [self.first]

    @cached_property
    def wrong(self) -> list[str]:
        return [name for name in self.own if self._is_off(name)]

    @cached_property
    def earlier(self) -> list[str]:
        return [name for name in self.order[: self.order.index(self.first)] if name not in self.own]

    def _surely_right(self, name: str) -> bool:
        key, case = Key("backward", name), self.model.cases[0]
        return not self._is_off(name) and case.noise(key) < length(case.expected[key].value) / 10

    @cached_property
    def later(self) -> list[str]:
        after = self.order[self.order.index(self.first) :]
        return [name for name in after if name not in self.own and self._surely_right(name)]

    @cached_property
    def local(self) -> bool:
        """What came into the layer was right, since a gradient made from it is."""
        layer = self.graph.reaching(self.wrong) - self.graph.reaching(self.later)
        fed = [n for n in self.earlier if not layer.isdisjoint(self.graph.reaching([n]))][-4:]
        passes_on = any(map(self._surely_right, fed)) and not any(map(self._is_off, self.earlier))
        return bool(layer_of(self.first)) and (passes_on or any(map(self._surely_right, self.own)))

    @cached_property
    def suspects(self) -> list[int]:
        """The edges that lead to a wrong gradient, and to none that is right and comes later."""
        leads = self.graph.reaching(self.wrong) - self.graph.reaching(self.later)
        edges = [*enumerate(self.graph.edges)]
        found = [i for i, (node, index) in edges if node.next_functions[index][0] in leads]
        inside = [i for i in found if self.graph.owners[edges[i][1][0]] == layer_of(self.first)]
        return inside if self.local and inside else found

    def _layers(self, places: Sequence[int]) -> list[str]:
        """The one with the most intricate backward first."""
        edges, steps = self.graph.edges, Counter[str]()
        for node, _ in (edges[place] for place in reversed(places)):
            steps[self.graph.owners[node]] += step_of(node) not in (*PLAIN, *PASSING)
        return [name for name, _ in steps.most_common()]

    @cached_property
    def groups(self) -> list[tuple[int, ...]]:
        edges = self.graph.edges
        places = [place for place in self.suspects if step_of(edges[place][0]) not in PLUMBING]
        alike = chain.groups_of([edges[place] for place in places], len(places) <= MOST_SINGLY)
        return [tuple(places[index] for index in group) for group in alike]

    def _share(self, case: Case, cut: Results, names: Sequence[str]) -> float | None:
        """How much too much flows along an edge, if that alone accounts for these gradients."""
        keys = [Key("backward", name) for name in names]
        gap = np.concatenate([(case.gap(k) / case.noise(k)).ravel() for k in keys])
        through = [((case.expected[k].value - cut[k]) / case.noise(k)).ravel() for k in keys]
        flow = np.concatenate(through)
        share = float(flow @ gap / (flow @ flow))
        fits = length(gap - share * flow) <= min(2 * len(keys) ** 0.5, length(gap) / 4)
        return share if fits else None

    @cached_property
    def scaled(self) -> list[tuple[int, ...]]:
        """The groups of edges at which one factor gives the candidate's gradients."""
        case, near = self.model.cases[0], [*self.own, *self.earlier[-NEIGHBOURS:]]
        cuts = {group: self.graph.pull_with(near, group, chain.cut) for group in self.groups}
        for names in (near, self.own):  # the same bug in the next block spoils the first try
            fitting = [g for g, cut in cuts.items() if self._share(case, cut, names) is not None]
            if fitting:
                return fitting
        return []

    def _factor(self) -> Cause | None:
        if self.local:
            return None
        shares = [
            self._share(case, graph.pull_with(self.own, self.scaled[0], chain.cut), self.own)
            for case, graph in zip(self.model.cases, self.model.graphs)
        ]
        if None in shares or np.ptp(known := np.array(shares, float)) > abs(known[0]) / 10:
            return None
        edges, share = self.graph.edges, float(np.median(known))
        steps = [step_of(edges[group[0]][0]) for group in self.scaled]
        steps = [SPOKEN.get(s, s) for s in [s for s in steps if s not in PASSING] or steps]
        step = " or ".join([*dict.fromkeys(steps)][:3])
        if abs(share + 1) < 1e-3:
            return Cause("missing-term", chain.MISSING.format(step), len(shares))
        times = f"{1 + share:.3g}" if abs(share) > 0.05 else f"1 {'+-'[share < 0]} {abs(share):.2g}"
        return Cause("factor", f"the gradient through {step} is {times} times torch's", len(shares))

    def _in_the_graph(self) -> Iterator[tuple[list[str], Variant]]:
        def predict(group: Any, change: Any, case: Case, graph: Graph) -> Results:
            return graph.pull_with(self.own, group, change)

        edges = self.graph.edges
        for group in self.groups:
            for kind, text, change in chain.slips([edges[place] for place in group]):
                if change is not chain.cut:  # that is a factor of 0
                    bug = self.model.bug(Variant(text, text, kind), partial(predict, group, change))
                    yield self._layers(group), bug

    def _of_call(self, number: int) -> Iterator[Variant]:
        """Each bug of the call's row, carried on from that call to the first wrong layer."""
        call, device = self.graph.calls[number], self.model.op.device
        row, leads = OPS[call.name], self.graph.reaching(self.wrong)
        op = replace(self.model.op, twin=row.twin, outputs=None)
        examples = {
            id(graph): graph.calls[number].example(graph.gradient_at(graph.calls[number]))
            for graph in self.model.graphs
        }
        example, catalogues = examples[id(self.graph)], dict[Any, dict[Key, Variant]]()
        for name in (name for name, edge in call.starts.items() if edge.node in leads):
            plant, seen = Planter(op, Key("backward", name), example), Counter[str]()
            listed = [*bugs.known(Posed(call.name, row), plant), *chain.bugs(row, plant)]
            for bug in (bug for bug in listed if isinstance(bug, Variant)):
                seen[bug.name] += 1
                catalogues.setdefault((bug.name, seen[bug.name]), {})[plant.key] = bug

        true = {graph: op.expected(example) for graph, example in examples.items()}

        def predict(by_input: dict[Key, Variant], case: Case, graph: Graph) -> Results:
            starts, changes = [], []
            for key, bug in by_input.items():
                ask: Any = changed(row, (bug,)).predict
                change = ask(examples[id(graph)])[key].value - true[id(graph)][key].value
                starts.append(graph.calls[number].starts[key.name])
                changes.append(to_torch(np.asarray(change), device))
            moved = graph.pull(self.own, starts, changes)
            return {key: case.expected[key].value + change for key, change in moved.items()}

        for by_input in catalogues.values():
            key, bug = next(iter(by_input.items()))
            text = f"in {call.name}, {bug.meaning(key)}"
            yield self.model.bug(replace(bug, text=text), partial(predict, by_input))

    def _known(self) -> Iterator[tuple[list[str], Variant]]:
        edges = self.graph.edges
        nodes = {edges[place][0] for place in self.suspects}
        calls = [(n, call) for n, call in enumerate(self.graph.calls) if call.end.node in nodes]
        for number, call in calls[::-1][:MOST_CALLS]:
            try:
                yield from (([call.owner], bug) for bug in self._of_call(number))
            except INAPPLICABLE:
                continue

    def _likeliest(self) -> list[str]:
        """Without a fit, the steps that the gradient takes before it reaches the layer."""
        if self.local:
            return [layer_of(self.first)]
        edges, uses = self.graph.edges, {self.graph.leaves[name] for name in self.own}
        for node in self.graph.owners:
            handing = step_of(node) in PASSING
            if handing and not uses.isdisjoint(children(node)) and len([*children(node)]) == 1:
                uses.add(node)
        right = self.graph.reaching(self.later)
        before = [
            place
            for place in self.suspects
            if uses.isdisjoint(children(node := edges[place][0]))
            and (step_of(node) != "add" or node in right)  # a fork, where a path may go astray
        ]
        # With a single tensor and none before it, nothing shows that what came in was wrong.
        alone = [layer_of(self.first)] * (
            not self.own[1:] and not any(map(self._is_off, self.earlier))
        )
        return [*dict.fromkeys([*self._layers(before or self.suspects), *alone])]

    def place(self) -> Place:
        text = f"Going backwards, the first wrong gradient is that of {self.first}"
        text += f", and that of {self.later[0]} is still right." if self.later else "."
        if self.scaled:
            layers = self._layers([place for group in self.scaled for place in group])
            layers, cause = [layer_of(self.first)] if self.local else layers, self._factor()
            if cause and cause.fits < ENOUGH:  # too few examples to call it the cause
                return Place(layers, "backward", f"{text} In this example {cause.text}.")
            return Place(layers, "backward", text, cause)
        enough = len(self.model.cases) * len(self.own) >= ENOUGH
        for source in (self._known, self._in_the_graph) if enough else ():
            for layers, bug in source():
                if cause := diagnose(self.model.evidence, [bug]):
                    return Place(layers, "backward", text, cause)
        return Place(self._likeliest(), "backward", text)
