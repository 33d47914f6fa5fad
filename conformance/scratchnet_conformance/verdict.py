"""From many trials to one verdict. Needs no torch, so a replay concludes the same way."""

from dataclasses import dataclass, field

from .answers import worst_element
from .report import Cause, Report, TensorResult
from .trial import STAGES, Trial, merge

DECISIVE_EXAMPLES = 5
ELEMENTS_KEPT = 1_000_000  # past this, only the failure to be explained keeps its arrays


@dataclass
class Survey:
    examples: int = 0
    steps: int = 0
    elements: int = 0
    tensors: dict[str, TensorResult] = field(default_factory=dict)
    failures: list[Trial] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    other_subgradient: bool = False
    torch_side_off: str = ""
    curves: dict[str, list[float]] = field(default_factory=dict)

    def add(self, trial: Trial) -> bool:
        self.examples += 1
        self.steps += trial.steps
        merge(self.tensors, trial.tensors.values())
        self.notes |= dict.fromkeys(trial.notes)
        self.other_subgradient |= trial.other_subgradient
        self.torch_side_off = self.torch_side_off or trial.torch_side_off
        self.curves = max(self.curves, trial.curves, key=lambda c: sum(map(len, c.values())))
        if trial.failed:
            self.failures.append(trial)
            self.elements += sum(a.size for moment in trial.moments for a in moment.yours.values())
            if self.elements > ELEMENTS_KEPT and self.telling is not trial:
                trial.drop_arrays()
        return not trial.failed

    @property
    def telling(self) -> Trial:
        """The failure to explain: on ordinary inputs if any, and as early in the flow as any."""

        def order(trial: Trial) -> tuple[bool, bool, float, float]:
            only_promoted = not (trial.moments or trial.breakage)
            return only_promoted, not ordinary(trial), *trial.progress

        return min(self.failures, key=order)


def ordinary(trial: Trial) -> bool:
    return bool(trial.draw.get("regime", "ordinary") == "ordinary")


def conclude(survey: Survey, report: Report) -> None:
    report.examples, report.steps, report.curves = survey.examples, survey.steps, survey.curves
    report.tensors = sorted(survey.tensors.values(), key=lambda tensor: STAGES.index(tensor.stage))
    report.notes += survey.notes
    report.other_subgradient = survey.other_subgradient
    if survey.other_subgradient:
        report.notes.append("at a kink or tie you take a valid subgradient that is not torch's.")
    if survey.torch_side_off:
        report.torch_side_off = True
        report.notes.append(survey.torch_side_off)
    if survey.failures:
        report.verdict = "fault"
        return
    needed = min(DECISIVE_EXAMPLES, -(-(survey.steps or survey.examples) // 4))
    for tensor in report.tensors:
        if tensor.status == "ok" and tensor.decisive < needed:
            tensor.status = "undecided"
    # A loop need not yield its gradients, since its updates answer for them.
    optional = "backward" if survey.steps else None
    unchecked = [
        t.name for t in report.tensors if t.status == "not checked" and t.stage != optional
    ]
    loose = [tensor.name for tensor in report.tensors if tensor.status == "undecided"]
    if unchecked or loose or not report.tensors:
        report.headline = (
            f"your code gave no {', '.join(unchecked)}"
            if unchecked
            else f"nothing moved, or rounding could hide an error, in {', '.join(loose) or 'all'}"
        )
        return
    tried = f"{survey.examples} example{'s' * (survey.examples != 1)}"
    report.verdict = "pass"
    report.headline = (
        f"{f'{survey.steps} steps in ' if survey.steps else ''}{tried}, "
        f"{report.used:.0%} of the rounding bound used"
    )
    if report.resolution < 1:
        report.headline += f", errors down to {report.resolution:.0e} visible"


def locate(trial: Trial, report: Report) -> None:
    """Say where one failed trial first went wrong."""
    breakage = trial.breakage
    if trial.moments and not (breakage and breakage.kind in ("mutation", "leftover-state")):
        first = trial.moments[0]
        name = first.wrong[0]
        yours, answer = first.yours[name], first.answers[name]
        report.step, report.stage = first.step, answer.stage
        report.element = worst_element(name, yours, answer)
        report.headline = f"{name} is wrong"
        if yours.shape != answer.value.shape:
            report.headline = f"{name} has shape {yours.shape}; expected {answer.value.shape}"
    elif breakage:
        report.headline, report.stage = breakage.text, breakage.stage
        report.step = trial.steps + 1 if trial.steps else None
        report.traceback = breakage.trace
    else:
        report.headline = "float32 comes back as float64"
    if report.step is not None:
        report.headline = f"at step {report.step}, {report.headline}"


def observed_cause(trial: Trial) -> Cause | None:
    """A cause that was seen directly, and needs no fitting."""
    texts = {
        "mutation": "an in-place operation on an array that belongs to the caller",
        "leftover-state": "state left over from the last call, such as a gradient never reset",
        "dropped-batch": "a loop that skips a batch, such as a short last one",
        "mask": "a mask that is not drawn element by element with probability p",
    }
    kind = trial.breakage.kind if trial.breakage else ""
    return Cause(kind, texts[kind]) if kind in texts else None
