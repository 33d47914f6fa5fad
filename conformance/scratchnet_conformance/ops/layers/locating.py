"""Decides whether a model's forward or its backward is at fault, and then looks there."""

from collections.abc import Mapping
from dataclasses import replace

from ...core.expected import OUTPUT, Key, layer_of
from ...core.report import Place
from ...oracle.device import torch_side
from .backward import Backward
from .forward import Forward
from .graph import common_layer
from .model import Model, length

Rights = Mapping[str, bool]  # by layer, in the order of the forward, whether something was right
AVERAGED_AWAY = 1e-2  # what a loss, being a mean, keeps of a relative error in the outputs
HINT = "Layer outputs would tell where: a training loop may yield them as a fourth item."


def _could_hide(model: Model, last: list[Key]) -> bool:
    """Whether a forward fault that moves these gradients so far could leave a loss unmoved."""
    case = model.cases[0]
    if OUTPUT not in case.expected or (loss := case.expected[OUTPUT].value).size > 1:
        return False
    moved = max(length(case.gap(key)) / length(case.expected[key].value) for key in last)
    return moved * AVERAGED_AWAY * length(loss) < case.noise(OUTPUT)


def _search(model: Model, outputs: Rights, statistics: Rights) -> Place | None:
    keys = [Key("backward", name) for name in model.graphs[0].leaves]
    order = [key for key in keys if key in model.cases[0].yours]
    wrong = [key.name for key in order if key in model.off]
    in_the_output = [key for key in model.off if key.stage == "forward"]
    last = [key for key in order if layer_of(key.name) == layer_of(order[-1].name)]
    # A slight forward fault can hide in a loss, and still shows in the last layer's gradients.
    forward = Forward(model, [*in_the_output, *(key for key in last if key in model.off)])
    if outputs and (in_the_output or not all(outputs.values())):
        return forward.explained(forward.by_outputs(outputs))
    if statistics and in_the_output:
        return forward.explained(forward.by_statistics(statistics))
    if forward.signs and (place := forward.by_zeroing()):
        return forward.explained(place)
    if in_the_output:
        zeroed = "It stays with every residual branch zeroed. " * bool(
            forward.branches and model.rerun
        )
        place = forward.explained(Place([], "forward", ""))
        return place if place.layers else Place([], "forward", zeroed + HINT)
    if not wrong:
        return None
    backward = Backward(model, wrong[-1])
    place = backward.place()
    if model.off >= {*last} and not (place.cause or backward.scaled) and _could_hide(model, last):
        text = "The last layer's gradients are off too, by less than the loss would show. "
        return Place([], "forward or backward", text + HINT)
    return place


def place_in(model: Model, outputs: Rights, statistics: Rights) -> Place | None:
    if any(
        case.yours[k].shape != e.value.shape
        for case in model.cases
        for k, e in case.expected.items()
        if k in case.yours
    ):
        return None
    with torch_side(model.op.device):
        place = _search(model, outputs, statistics)
    if place is None or len(place.layers) < 2:
        return place
    common, leaves = common_layer(place.layers), model.graphs[0].leaves
    inside = sum(name.startswith(f"{common}.") for name in leaves)
    # The list of all blocks would say next to nothing.
    if not common or common not in model.graphs[0].ends or inside > 0.6 * len(leaves):
        return place
    likeliest = f" Within {common}, look first at {place.layers[0]}." * (place.layers[0] != common)
    return replace(place, layers=[common], text=place.text + likeliest)
