"""The comparisons that the other tests rest on."""

import math
from types import SimpleNamespace

import pytest
import torch

from tests.integration.workers.checks import assert_same_learning, gradient_gap


def training(later_gradient=1.0, log_prob=-1.0):
    steps = [SimpleNamespace(log_probs=torch.tensor([-1.0, log_prob]), metrics={})]
    gradients = [torch.ones(2), torch.tensor([1.0, later_gradient])]
    return SimpleNamespace(ranks=[SimpleNamespace(gradients=gradients, steps=steps)])


def test_a_nan_in_a_later_gradient_is_neither_near_nor_far():
    assert math.isnan(gradient_gap(training(), training(later_gradient=math.nan)))


@pytest.mark.parametrize("fault", ["later_gradient", "log_prob"])
def test_a_nan_is_not_the_same_learning(fault):
    assert_same_learning(training(), training())
    with pytest.raises(AssertionError):
        assert_same_learning(training(), training(**{fault: math.nan}))
