"""A replay shares nothing with other replays, or with the rest of the process."""

import subprocess
import sys

import pytest

import replay_schedules


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
def test_a_random_schedule_in_a_new_process(seed):
    subprocess.run([sys.executable, replay_schedules.__file__, str(seed)], check=True)
