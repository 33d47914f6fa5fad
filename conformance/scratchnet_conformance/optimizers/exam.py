"""The examination of one optimiser."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from scratchnet.errors import InputError, require, require_known
from scratchnet.ops import Array

from ..answers import Answers
from ..bound import Bound
from ..conventions import CONVENTIONS
from ..device import read_answers, to_torch
from ..examination import Examination
from ..factors import ENOUGH, Sample, clipping_cause, factor_cause, noise_cause
from ..report import Cause, Report
from ..request import declared, takes_any_keyword
from ..search import Space, sweep
from ..snippets import MOST_SPELT_OUT, literal, show, snippet
from ..trial import Breakage, Draw, Trial, call
from ..verdict import Survey, locate, ordinary
from .candidate import Case, Reference, follow, update_names
from .stepper import FIXED_RATE, NEUTRAL, Stepper, conventions_of, family_of, slips_of

# Besides torch's default, which comes first.
DRAWN: dict[str, Sequence[Any]] = {
    "lr": (0.5, 0.03),
    "momentum": (0.9, 0.5),
    "dampening": (0.3,),
    "nesterov": (True,),
    "weight_decay": (0.1, 0.003),
    "betas": ((0.5, 0.9), (0.8, 0.99)),
    "eps": (1e-3, 1e-6),
    "amsgrad": (True,),
    "alpha": (0.9, 0.5),
    "centered": (True,),
    "rho": (0.5, 0.95),
    "lr_decay": (0.2,),
    "initial_accumulator_value": (0.1,),
    "maximize": (True,),
}
SHAPES = (
    ((1,),),
    ((1,), (1,)),
    ((3,), (3,)),
    ((2, 3), (2,)),
    ((4, 5), (4,), (1, 4)),
    ((40, 9), (2,)),
)
REGIMES = ("ordinary", "tiny gradients", "large gradients", "zero gradients", "fading gradients")
FRESH, DORMANT_STEPS = 8, 100
UNSUPPORTED = ("LBFGS", "SparseAdam")


def _gradients(rng: np.random.Generator, shape: tuple[int, ...], regime: str, step: int) -> Array:
    g = rng.standard_normal(shape)
    match regime:
        case "tiny gradients":
            return g * 10 ** rng.uniform(-10, -5)
        case "large gradients":
            return g * 1e4
        case "zero gradients":
            return np.asarray(g * (rng.random(shape) < 0.5) + 0.0)
        case "fading gradients":
            return g * 0.01 ** min(step, 3)
    g = g.round(1) + 0.05  # short to print, and never zero
    if g.size > 100 and step < DORMANT_STEPS:
        g[0] = 0.0  # like the weights of a pixel that is almost always blank
    return g


class Exam(Examination):
    def __post_init__(self) -> None:
        super().__post_init__()
        like, make = self.request.like, self.request.functions["make"]
        classes = {k: v for k, v in vars(torch.optim).items() if isinstance(v, type)}
        if isinstance(like, str):
            require_known(like, [name for name in classes if name != "Optimizer"], "optimiser")
            like = classes[like]
        is_optimizer = isinstance(like, type) and issubclass(like, torch.optim.Optimizer)
        require(is_optimizer, f"like= takes a name or class of torch.optim, not {like!r}")
        self.kind, self.family = like, family_of(like)
        self.defaults = declared(inspect.unwrap(like.__init__), 2)
        self.pinned: dict[str, Any] = self.request.details["hyper"]
        for name in self.pinned:
            require_known(name, self.defaults, f"hyperparameter of {like.__name__}:")
        self.keywords, accepts_all = declared(make, 1), takes_any_keyword(make)
        offered = [*self.keywords, *["lr"] * accepts_all]
        self.varied = [
            k for k in DRAWN if k in self.defaults and k in offered and k not in self.pinned
        ]
        self.passed = self.varied + [k for k in self.pinned if k in self.keywords or accepts_all]
        for name, default in self.keywords.items():
            if default is inspect.Parameter.empty:
                require_known(name, self.defaults, f"parameter of make, for {like.__name__}:")
        require(
            like.__name__ not in UNSUPPORTED, f"{like.__name__} needs a closure or sparse tensors"
        )
        self.example = self.request.details.get("example")

    def unvaried(self) -> list[str]:
        return [name for name in self.keywords if name not in self.defaults]

    @property
    def space(self) -> Space:
        space: Space = {"steps": (1, 2, 3, 5, 8, 8, 12), "shapes": SHAPES, "regime": REGIMES}
        space |= {"changing rate": (False, True), "start": (0.0, 1.0, 1.0, 1e-3)}
        return space | {name: (self.defaults[name], *DRAWN[name]) for name in self.varied}

    @property
    def count(self) -> int:
        return 1 if self.example else self.request.profile.optimizer_examples

    def swept(self) -> Iterator[Draw]:
        if not self.example:
            # Every option at once, then each alone, so that none depends on being drawn.
            plain = {name: self.defaults[name] for name in self.varied}
            busy = {name: DRAWN[name][0] for name in self.varied if name != "maximize"}
            needs = {"nesterov": "momentum", "dampening": "momentum", "amsgrad": "betas"}
            alone = [
                {k: v for k, v in busy.items() if k in (name, needs.get(name))} for name in busy
            ]
            fixed = {"steps": 5, "shapes": SHAPES[4], "changing rate": True, "start": 1.0}
            draws = sweep(self.space, len(alone) + 1, (self.request.seed, 1), regime="ordinary")
            for draw, chosen in zip(draws, [busy, *alone]):
                regime = "fading gradients" if "amsgrad" in chosen else "ordinary"
                yield draw | fixed | plain | chosen | {"regime": regime}
        yield from super().swept()
        if not self.example:
            steps = {
                "steps": self.request.profile.long_run,
                "lr": self.defaults["lr"],
                "shapes": SHAPES[-1],
                "start": 1e-3,
            }
            yield next(sweep(self.space, 1, (self.request.seed, 3))) | fixed | busy | steps

    def _hyper(self, chosen: dict[str, Any]) -> dict[str, Any]:
        numbers = {k: v for k, v in self.accepted.items() if v is not None}
        hyper: dict[str, Any] = {
            name: value for name, value in numbers.items() if name in self.defaults
        }
        if "betas" in self.defaults:
            beta1, beta2 = self.defaults["betas"]
            hyper["betas"] = numbers.get("beta1", beta1), numbers.get("beta2", beta2)
        hyper |= {name: chosen.get(name, self.defaults[name]) for name in self.varied} | self.pinned
        if hyper.get("nesterov"):  # torch takes it only with momentum and no dampening
            if "dampening" in self.varied:
                hyper["dampening"] = 0.0
            if not hyper.get("momentum") and "momentum" in self.varied:
                hyper["momentum"] = 0.9
            if "nesterov" in self.varied:
                hyper["nesterov"] = bool(hyper.get("momentum")) and not hyper.get("dampening")
        return hyper

    def _takes_rate(self, case: Case) -> bool:
        params, hyper = [p.copy() for p in case.params], {k: case.hyper[k] for k in case.passed}
        try:
            return "lr" in declared(
                call("", "", self.request.functions["make"], params, **hyper), 1
            )
        except Breakage:
            return False

    def case(self, draw: Draw) -> Case:
        dtype = self.request.dtype
        if given := self.example:
            for key in given:
                require_known(
                    key, ["params", "grads", "rates", *self.varied], "part of the example"
                )
            require({"params", "grads"} <= given.keys(), "example= needs params and grads")
            params = [np.array(p, dtype) for p in given["params"]]
            grads = [[np.array(g, dtype) for g in step] for step in given["grads"]]
            return Case(params, grads, self._hyper(given), self.passed, given.get("rates"))
        rng, steps = np.random.default_rng(draw["seed"]), range(draw["steps"])
        starts = (rng.standard_normal(shape).round(1) * draw["start"] for shape in draw["shapes"])
        params = [(start + 0.0).astype(dtype) for start in starts]
        grads = [
            [_gradients(rng, p.shape, draw["regime"], t).astype(dtype) for p in params]
            for t in steps
        ]
        case = Case(params, grads, self._hyper(draw) | draw.get("instead", {}), self.passed)
        if self._takes_rate(case):
            lr = case.hyper.get("lr", self.defaults["lr"])
            case.rates = [lr * (1, 0.5, 2, 0.25)[t % 4 * draw["changing rate"]] for t in steps]
        return case

    def reference(self, case: Case, lockstep: bool = True) -> Reference:
        dtype, bound = self.request.dtype, Bound(self.request.dtype)
        params = [to_torch(array, self.device) for array in case.params]
        try:
            stepper = Stepper(self.kind(params, **case.hyper), self.accepted, bound)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(
                f"torch's {self.kind.__name__} refuses {case.hyper}: {error}"
            ) from None

        def answer(step: int, yours: list[Array]) -> Answers:
            for p, mine, g in zip(params, yours, case.grads[step]):
                if lockstep:
                    p.copy_(to_torch(mine, self.device))
                    bound.forget(p)
                p.grad = to_torch(g, self.device)
            before = [p.clone() for p in params]
            if case.rates and FIXED_RATE not in self.accepted:
                stepper.optimizer.param_groups[0]["lr"] = case.rates[step]
            stepper.step()
            moves = (bound.track(p - old, bound.error(p).clone()) for p, old in zip(params, before))
            named = {name: (move, "update") for name, move in zip(update_names(len(params)), moves)}
            return read_answers(bound, named, dtype)

        return answer

    def trial(self, draw: Draw) -> Trial:
        case = self.case(draw)
        trial = follow(self.request, self.accepted, case, self.reference(case), draw)
        return trial

    def conventions(self, trial: Trial) -> list[str]:
        if self.example or not trial.moments:
            return []
        free = [
            name for name in self.defaults if name not in self.passed and name not in self.pinned
        ]
        free += ["beta1", "beta2"] * ("betas" in free)
        return conventions_of(self.family, {}) + [name for name in free if name in CONVENTIONS]

    def _cause(self, found: Trial, failures: list[Trial]) -> Cause | None:
        alike = [
            t.draw | {"steps": max(t.draw["steps"], 5)}
            for t in failures
            if ordinary(t) == ordinary(found)
        ]
        draws = [alike[i % len(alike)] | {"seed": 1000 + i} for i in range(FRESH)]
        draws = [d for d in draws if d["steps"] < 20] or draws[:ENOUGH]
        draws += sweep(self.space, FRESH, (self.request.seed, 2), regime=found.draw["regime"])
        fresh = [self.trial(draw) for draw in draws]
        if sum(trial.failed for trial in fresh) < ENOUGH:
            return None
        for switch, kind, text in slips_of(self.family, {}, int(found.progress[0]) - 1):
            slipped = self.under(self.accepted | switch)
            if not any(slipped.trial(draw | {"hasty": True}).failed for draw in draws):
                return Cause(kind, text, len(draws))
        name = found.culprit or ""
        samples = [
            Sample(moment.yours[name], moment.answers[name], _suspects(trial.case))
            for trial in fresh
            for moment in trial.moments
            if name in moment.yours
        ]
        if not any(sample.yours.any() for sample in samples):
            text = "the parameters never change: update them in place, or return the new ones"
            return Cause("missing-term", text, len(samples))
        if not all(np.isfinite(sample.yours).all() for sample in samples):
            return None
        cause = factor_cause(name, samples) or clipping_cause(name, samples)
        if not cause and self.request.dtype == "float64":
            cause = noise_cause(samples)
        return cause or self._mishandled([trial.draw for trial in fresh if trial.failed])

    def _mishandled(self, draws: list[Draw]) -> Cause | None:
        """A hyperparameter that cures every failure when it is switched off."""
        for name, (off, kind) in NEUTRAL.items():
            instead = (
                {name: off} | {"nesterov": False}
                if name == "momentum" and self.family == "SGD"
                else {name: off}
            )
            if name in self.passed and name != "eps":
                cured = (self.trial(draw | {"instead": instead, "hasty": True}) for draw in draws)
                if not any(trial.failed for trial in cured):
                    text = f"{name} is mishandled: every failure passes with {name}={off}"
                    return Cause("option" if "option" in kind else kind, text, len(draws))
        return None

    def explain(self, survey: Survey, report: Report) -> None:
        trial = found = survey.telling
        if not self.example:
            trial = self.shrunk(found) if found.draw["steps"] < 20 else found
            regimes = dict.fromkeys(t.draw["regime"] for t in survey.failures)
            report.fails_on = (
                "It fails on ordinary inputs."
                if ordinary(found)
                else f"Ordinary inputs pass. It fails only with {', '.join(regimes)}."
            )
            report.cause = self._cause(found, survey.failures) if found.moments else None
        locate(trial, report)
        case, steps = trial.case, report.step or 1
        example = {"params": case.params, "grads": case.grads[:steps]}
        example |= {name: case.hyper[name] for name in self.varied}
        example |= {"rates": case.rates[:steps]} if case.rates else {}
        small = steps * sum(p.size for p in case.params) <= MOST_SPELT_OUT
        report.example = {
            k: show(v) for k, v in example.items() if steps < 20 or k not in ("grads", "rates")
        }
        report.snippet = snippet(
            self.request, self.accepted, example=literal(example) if small else None
        )

    def afterthoughts(self) -> list[str]:
        return [
            f"your default {name} is {self.keywords[name]}, and torch's is {self.defaults[name]}."
            for name in self.varied
            if self.keywords.get(name, inspect.Parameter.empty)
            not in (inspect.Parameter.empty, self.defaults[name])
        ]

    def _answered(self, case: Case) -> dict[str, Any]:
        reference = self.reference(case, lockstep=False)
        return {"case": case, "steps": [reference(i, case.params) for i in range(len(case.grads))]}

    def record(self) -> list[Any]:
        draws = [draw for draw in self.swept() if draw["steps"] < 20][
            : 2 * len(REGIMES) + len(self.varied)
        ]
        short = {"steps": 5, "shapes": SHAPES[3]}
        return [self._answered(self.case(draw | short)) for draw in draws]

    def answers_today(self, recorded: Any) -> Any:
        return self._answered(recorded["case"])


def _suspects(case: Case) -> dict[tuple[str, str], float]:
    lr = {} if case.rates or "lr" not in case.hyper else {("option", "lr"): case.hyper["lr"]}
    return lr | {("size-factor", "the number of tensors"): len(case.params)}
