"""Finding and accepting conventions."""

from scratchnet import ops
from scratchnet_conformance import check_op
from tests.conftest import failure


def test_a_convention_is_as_strict_once_accepted():
    def forward(x, weight, bias):
        return ops.linear(x, weight.T, bias)

    def backward(error):
        return lambda g, c: (g @ c.weight, c.x.T @ g * (1 + error), g.sum(0))

    assert failure(check_op, forward, backward(0), like="linear").accept == ["weights_in_out"]
    for accept in (None, "weights_in_out"):
        report = failure(check_op, forward, backward(1e-10), like="linear", accept=accept)
        assert (report.verdict, report.element.tensor) == ("fault", "grad weight")
        assert report.accept == ["weights_in_out"]
