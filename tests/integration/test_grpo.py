"""The first steps of examples/grpo.py, as a user runs it."""

import subprocess
import sys

import numpy as np

from tests.support.forcing import TOLERANCE
from tests.support.models import ROOT


def test_ratios_are_1_before_every_update_and_the_reward_rises():
    command = [sys.executable, "-m", "examples.grpo", "--steps", "4"]
    print(printed := subprocess.check_output(command, text=True, cwd=ROOT))
    steps, versions, rollouts, traces, rewards, furthest = np.loadtxt(printed.splitlines()[1:]).T

    assert list(versions) == list(steps - 1) == [0, 1, 2, 3]
    assert all(traces == 2 * rollouts), "every episode crosses a boundary"
    assert all(furthest < TOLERANCE)
    assert rewards[-1] > rewards[0] + 0.2
