"""Scripts as they go to torchrun: their variables, steps, data and files."""

import json
import os
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from torch_ext._cli.main import main

HEADER = "import json, os, shutil, sys, torch, torch.distributed as dist; from torch import nn\n"
TRAINING = """
dist.init_process_group("nccl", device_id=torch.device("cuda", int(os.environ["LOCAL_RANK"])))
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 8)).cuda())
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
def backward():
    model(torch.randn(4, 8, device="cuda")).sum().backward()
"""
FORWARD = 2 * 2 * 4 * 8 * 256


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Plans these parts of a script. Gives the exit status, the JSON, and all that was printed."""
    monkeypatch.chdir(tmp_path)

    def run(*parts, flags="--world-size 2"):
        Path("train.py").write_text(HEADER + "".join(map(textwrap.dedent, parts)))
        monkeypatch.setattr(
            sys, "argv", ["torch_ext", "plan", "train.py", "--json", "p.json", *flags.split()]
        )
        status, text = main(), "".join(capsys.readouterr())
        return status, json.loads(Path("p.json").read_text()) if status < 2 else None, text

    return run


def test_a_rank_has_torchruns_variables_and_the_scripts_arguments(run):
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK"
    status, plan, text = run(
        f"""
        assert __name__ == "__main__" and not dist.is_initialized()
        dist.init_process_group("any", store=dist.TCPStore("localhost", 1), rank=9, world_size=10)
        print(*map(os.getenv, "{names}".split()), dist.get_rank(), dist.get_backend(), sys.argv[1:])
        torch.ones(2, 3) @ torch.ones(3, 4)
        sys.exit(0)
        """,
        flags="--world-size 10 --ranks 9 --ranks-per-host 4 -- --json -- x",
    )
    assert "9 10 1 2 2 9 any ['--json', '--', 'x']" in text
    assert (status, plan["ranks"][0]["step"], plan["ranks"][0]["flops"]["forward"]) == (0, None, 48)
    assert "communicate nothing" in text and "No problems" not in text and not plan["communicates"]
    assert "RANK" not in os.environ


def test_a_step_ends_at_the_optimizers_and_the_plan_ends_the_script(run):
    status, plan, text = run(
        TRAINING,
        """
        other = torch.optim.SGD(nn.Linear(1, 1).parameters())
        try:
            while True:
                with model.no_sync():
                    backward()
                backward()
                optimizer.step()
                other.step()
                optimizer.zero_grad()
        finally:
            print("went on")
        """,
    )
    rank = plan["ranks"][1]
    assert (status, plan["device"], rank["step"], rank["flops"]["forward"]) == (0, "cuda", 3, 2 * FORWARD)
    assert [call["kind"] for call in rank["collectives"]] == ["all_reduce"]
    assert "went on" not in text and plan["notes"] == [
        "The plan ended the script after step 3, and has not checked what follows."
    ]


def test_a_script_that_ends_early_has_its_last_step_measured(run):
    _, plan, text = run(TRAINING, "for _ in range(2): backward(); optimizer.step()\nbackward()")
    assert (plan["ranks"][0]["step"], plan["ranks"][0]["flops"]["forward"]) == (2, FORWARD)
    assert "before its steady state" in text


def test_a_call_by_one_rank_after_the_step_is_found(run):
    loop = 'while True: backward(); optimizer.step(); os.environ["RANK"] == "0" and dist.barrier()'
    status, plan, _ = run(TRAINING, loop)
    assert status == 1 and "train.py:8" in plan["problems"][0]["message"]


def test_whether_each_rank_fits(run):
    loop = """
        ballast = torch.empty(dist.get_rank() << 20, device="cuda")
        while True: backward(); optimizer.step()
        """
    status, plan, text = run(TRAINING, loop, flags="--world-size 2 --memory 1MiB")
    assert (status, plan["problems"], plan["memory_limit"]) == (1, [], 1 << 20)
    assert "Fits in 1 MiB: rank 0." in text and "Does not fit in 1 MiB: rank 1" in text
    assert "| module.0 " in text and "No problems" not in text
    assert plan["ranks"][0]["memory_by_module"]["module.0"] >= 3 * 4 * 9 * 256
    assert run(TRAINING, loop, flags="--world-size 2 --ranks 1 --memory 5mb")[0] == 0


@pytest.mark.parametrize(
    ("script", "text"),
    [
        ("sys.exit('no data')", "SystemExit: no data"),
        ("dist.init_process_group('gloo', rank=0, world_size=1)", "train.py:2 starts rank 0 of 1"),
        ("torch.multiprocessing.spawn(print)", "would train for real"),
        ("dist.TCPStore('localhost', 1).get('key')", "do not share"),
        ("torch.cuda.set_device(2)", "no GPU 2"),
    ],
)
def test_a_script_that_cannot_be_planned(run, script, text):
    status, _, printed = run(script)
    assert status == 2 and text in printed


LOADING = """
    from torch.utils.data import DataLoader, DistributedSampler, Dataset, TensorDataset, random_split

    class Ragged(Dataset):
        def __len__(self): return 6
        def __getitem__(self, at): return noise[at][noise[at] > 0].sign().sum() + self.offset

    def set_offset(worker): torch.utils.data.get_worker_info().dataset.offset = 100

    torch.manual_seed(0)
    data = TensorDataset(torch.arange(1 << 19).view(-1, 2), torch.load("saved.pt")["labels"].repeat(1 << 16))
    sampler = DistributedSampler(data, 2, 1)
    loaders = [DataLoader(data, 2, sampler=sampler, num_workers=n) for n in (0, 1)]
    loaders.append(DataLoader(random_split(TensorDataset(torch.arange(9)), [5, 4])[0], 3, shuffle=True))
    seen = [[each.tolist() for each in next(iter(loader))] for loader in loaders]
    noise = torch.randn(6, 50).abs()
    seen.append(next(iter(DataLoader(Ragged(), 2, num_workers=1, worker_init_fn=set_offset))).tolist())
    """


def test_data_loads_as_in_a_real_run(run):
    torch.save({"labels": torch.tensor([3, 1, 4, 1])}, "saved.pt")
    real = {"torch": torch}
    with torch.random.fork_rng(devices=[]):
        exec(textwrap.dedent(LOADING), real)
    status, plan, text = run(LOADING, "print(seen)", flags="--world-size 1")
    assert (status, plan["guesses"]) == (0, []) and str(real["seen"]) in text


def test_loaded_weights_stay_in_their_file(run):
    torch.save({"weight": torch.empty(4096, 4096), "size": torch.tensor(7)}, "model.pt")
    status, plan, text = run(
        """
        def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
        before, model = peak(), nn.Linear(4096, 4096, bias=False).cuda()
        saved = torch.load("model.pt", map_location="cuda")
        model.load_state_dict(saved, strict=False)
        model.weight = nn.Parameter(torch.load("model.pt")["weight"].half().cuda())
        print(saved["size"].device, int(saved["size"]), peak() - before < 48 << 20)
        """,
        flags="--world-size 1",
    )
    assert status == 0 and "cuda:0 7 True" in text
    assert plan["ranks"][0]["peak_bytes"] == 10 * 4096**2 + 8


SAVING = """
    import io, pathlib, numpy, torch.distributed.checkpoint as dcp
    state = model.state_dict()
    dcp.save(state, checkpoint_id="sharded")
    dcp.async_save(state, checkpoint_id="new_sharded").result()
    if dist.get_rank() == 1:
        for name in ("a.pt", "new.pt", pathlib.Path("link.pt")):
            torch.save(state, name)
        torch.save(state, "b.pt", _use_new_zipfile_serialization=False)
        for name in ("c.pt", "new_opened.pt"):
            with open(name, "wb") as file:
                torch.save(state, file)
        torch.save(state, "d.tmp")
        os.replace("d.pt", "d.old")
        os.replace("d.tmp", "d.pt")
        torch.save(state, buffer := io.BytesIO())
        pathlib.Path("e.tmp").write_bytes(buffer.getvalue())
        shutil.move("e.tmp", "e.pt")
        shutil.copy("a.pt", "f.pt")
        os.remove("g.pt")
        numpy.save("h.npy", numpy.ones(2))
        with open("i.pt", "r+b") as file:
            file.truncate(0)
        os.mkdir("step-1")
        pathlib.Path("step-1/config.json").write_text("{}")
        torch.save(state, "step-1/model.pt")
        shutil.rmtree("sharded")
        os.makedirs("sharded")
        print("step", file=open("log.txt", "a"))
        pathlib.Path("new.txt").write_text("first")
        pathlib.Path("new.txt").write_text("second")
    dist.barrier()
    for name in ("a.pt", "b.pt", "c.pt", "d.pt", "e.pt", "f.pt", "new.pt"):
        model.load_state_dict(torch.load(name, weights_only=name != "b.pt"))
    """


def test_nothing_is_lost(run):
    def files():
        return {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}

    Path("sharded").mkdir()
    for name in (*(f"{each}.pt" for each in "abcdefgi"), "h.npy", "sharded/.metadata", "log.txt"):
        Path(name).write_text("three weeks ")
    Path("link.pt").symlink_to("a.pt")
    before = files()
    status, plan, text = run(TRAINING, SAVING)
    assert status == 0, text
    Path("train.py").unlink(), Path("p.json").unlink()
    assert files() == before | {"log.txt": "three weeks step\n", "new.txt": "second"}
    assert "did not write or remove" in plan["notes"][0] and not Path("new_sharded").exists()


def test_a_distributed_checkpoint_by_one_rank_is_a_hang(run):
    save = "import torch.distributed.checkpoint as dcp\ndist.get_rank() or dcp.save({}, checkpoint_id='x')"
    status, plan, _ = run(TRAINING, save)
    assert (status, plan["problems"][0]["kind"]) == (1, "missing")


def test_a_thread_of_the_script_is_part_of_its_rank(run):
    _, plan, _ = run(
        """
        from concurrent.futures import ThreadPoolExecutor
        x = ThreadPoolExecutor().submit(lambda: torch.ones(1 << 30).cuda()).result()
        """,
        flags="--world-size 1",
    )
    assert (plan["device"], plan["ranks"][0]["peak_bytes"]) == ("cuda", 4 << 30)


def test_ranks_share_the_import_of_a_library_unless_it_asks_for_the_rank(run, monkeypatch):
    Path("site-packages").mkdir()
    monkeypatch.syspath_prepend("site-packages")
    Path("site-packages/common.py").write_text("import os; pid = os.getpid()")
    Path("site-packages/personal.py").write_text("import os; rank = os.getenv('RANK', '0')")
    script = """
        import common
        import personal
        assert (common.pid, personal.rank) == (os.getppid(), os.getenv("RANK"))
        """
    assert run(script, flags="--world-size 3")[0] == 0
