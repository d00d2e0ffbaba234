"""Scripts for third-party stacks, written for gloo, run as they are under MYEXT_REPLACE.

Each script trains on two ranks, and leaves in `result` what all ranks should agree on.
"""

import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torch_ext
from tests.integration.launch import run_as_torchrun
from tests.integration.training import CPU_ONLY, assert_all_match

pytestmark = pytest.mark.stacks

SCRIPTS = sorted(Path(__file__).with_name("gloo_scripts").glob("*.py"))


def run_script(script, folder, replace):
    def body(rank):
        os.chdir(folder)
        sys.argv = [str(script)]
        result = runpy.run_path(str(script), run_name="__main__")["result"]
        groups = list(dist.distributed_c10d._world.pg_map)
        if replace:
            infos = [torch_ext.group_info(group) for group in groups]
            assert {info.replaces for info in infos} == {("gloo",)}
            assert any(call.description.startswith("all_reduce") for info in infos for call in info.recent)
        else:
            assert {group._get_backend(torch.device("cpu")).name() for group in groups} == {"gloo"}
        return result

    folder.mkdir()
    env = {**CPU_ONLY, "HF_HUB_OFFLINE": "1", "MYEXT_REPLACE": replace}
    return run_as_torchrun(body, 2, env=env, timeout=280)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_script_learns_what_it_learns_on_gloo(script, tmp_path):
    on_gloo = run_script(script, tmp_path / "gloo", replace="")
    on_ours = run_script(script, tmp_path / "ours", replace="gloo")
    # A sum of two terms has only one rounding, so the bits are equal.
    assert_all_match(on_ours, on_gloo[0], rtol=0, atol=0)
