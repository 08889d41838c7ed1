"""Qwen2-VL, whose positions have three dimensions, on its own processor and model class."""

import os
import sys

import pytest

from tests.support.forcing import TOLERANCE
from tests.support.qwen_vl import torchvision
from tests.support.trainers import outcome

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    libraries, folder = torchvision(), tmp_path_factory.mktemp("qwen_vl")
    env = os.environ | {"LD_LIBRARY_PATH": str(libraries)}
    path = [libraries / "python3.11/site-packages"]
    return outcome(sys.executable, "qwen_vl_job.py", folder, env=env, path=path)


def test_logprobs_match_a_padded_batch_with_images_and_in_a_later_rollout_without(found):
    assert found["images"] == [[12, 6, 6, 6], [12, 6, 6], []]
    assert max(found["errors"]) < TOLERANCE


def test_a_batch_offers_no_flat_positions_and_no_packing(found):
    assert not found["has_positions"]
    assert "Leave pack_to out" in found["packed"]
