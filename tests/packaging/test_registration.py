import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from tests.ranks import run_ranks
from torch_ext._backend import register as _register

BYSTANDER = """
import json, sys, torch, torch.distributed as dist
modules = sorted(sys.modules)
behaviour = {"defaults": dist.Backend.default_device_backend_map}
for backend in (None, "gloo", "cpu:gloo", "cpu:gloo,cuda:gloo")[torch.cuda.is_available():]:
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    behaviour[str(backend)] = [dist.group.WORLD.name(), dist.get_backend_config()]
    dist.destroy_process_group()
print(json.dumps({"modules": modules, "behaviour": behaviour, "backends": dist.Backend.backend_list}))
"""


def run_python(program, monkeypatch, *, autoload):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", str(int(autoload)))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_program_that_does_not_use_us_behaves_as_without_the_package(monkeypatch):
    without, with_us = (json.loads(run_python(BYSTANDER, monkeypatch, autoload=on)) for on in (False, True))
    assert set(with_us["backends"]) - set(without["backends"]) == {"myext"}
    assert with_us["behaviour"] == without["behaviour"]
    # This keeps `import torch` fast. torch's search for entry points imports only the standard library.
    added = set(with_us["modules"]) - set(without["modules"])
    not_standard = {name for name in added if name.split(".")[0] not in sys.stdlib_module_names}
    assert not_standard == {
        "torch_ext",
        "torch_ext._backend.register",
        "torch_ext._compat",
        "torch_ext._backend",
        "torch_ext._compat.patch",
    }


@pytest.mark.parametrize("autoload", [False, True])
def test_registering_by_hand_works_before_torch_is_imported(monkeypatch, autoload):
    program = (
        "from torch_ext import register; register(); register(); import torch.distributed as dist;"
        "print(dist.Backend.backend_list.count('myext'), *dist.Backend.backend_capability['myext'])"
    )
    assert run_python(program, monkeypatch, autoload=autoload) == "1 cpu cuda\n"


def test_a_failure_to_register_is_logged_and_does_not_break_import_torch(monkeypatch, caplog):
    monkeypatch.delattr(dist.Backend, "_plugins")
    _register.autoload()
    assert "could not register the backend" in caplog.text


@pytest.mark.parametrize("backend", ["cpu:myext", "cpu:myext,cuda:myext"])
def test_ddp_accepts_a_device_and_backend_string(backend):
    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([float(rank)])).backward()
        return dist.group.WORLD.name(), model.module.weight.grad.item()

    assert run_ranks(body, 2, backend=backend) == [("custom", 0.5)] * 2
