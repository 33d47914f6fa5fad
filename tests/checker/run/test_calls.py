"""Mistakes in the call."""

import pytest
import torch

from scratchnet import InputError, ops
from scratchnet_conformance import check_op


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"like": "sigmod"}, "Did you mean 'sigmoid'?"),
        ({"accept": "weight_in_out"}, "Did you mean 'weights_in_out'?"),
        ({"accept": "eps"}, "needs a number"),
        ({"options": {"slope": 1}}, "unknown option"),
        ({"dtype": "float8"}, "unknown dtype"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"like": torch.exp}, "needs shapes="),
        ({"shapes": "n,f"}, "expected a signature"),
        ({"sizes": {"n": 10**9}}, "limit"),
        ({"like": torch.mm, "shapes": "(2,3),(4,5)"}, "the torch side failed"),
    ],
)
def test_bad_usage_is_no_mismatch(keywords, message):
    with pytest.raises(InputError) as caught:
        check_op(ops.relu, ops.relu_backward, **{"like": "relu"} | keywords)
    assert message in str(caught.value)
