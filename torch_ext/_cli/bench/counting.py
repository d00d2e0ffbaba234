"""``bench --counting``: how long torch_ext.flops takes to count a model, beside fvcore in the same run."""

import argparse
import importlib
import importlib.util
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from torch_ext._cli.usage import UsageError
from torch_ext._text import format_count, table

_OTHER_FLAGS = ("ops", "sizes", "dtypes", "modes", "peers", "all", "ranks", "hosts", "json", "plot")
_HEADER = ("model", "FLOPs", "myext s", "fvcore s", "ratio")


def main(arguments: argparse.Namespace) -> int:
    if any(getattr(arguments, flag) for flag in _OTHER_FLAGS) or arguments.device != "cpu":
        raise UsageError("--counting takes only --rounds and --threads")
    if not importlib.util.find_spec("transformers"):
        raise UsageError("--counting takes its models from transformers: pip install transformers")
    torch.set_num_threads(arguments.threads)
    counters = [importlib.import_module("torch_ext.flops")]
    try:
        counters.append(importlib.import_module("fvcore.nn"))
    except (ImportError, AttributeError) as error:  # The second where torch has no tracer.
        print(f"fvcore is left out: {error}")

    rows = []
    for name, model, inputs in _models():
        timed = counters[:1] if inputs.is_meta else counters  # Its target is a time, not a ratio.
        flops, *_ = [_count(counter, model, inputs)[0] for counter in timed]  # This round warms up.
        rounds = [[_count(counter, model, inputs)[1] for counter in timed] for _ in range(arguments.rounds)]
        ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
        comparison = (f"{theirs[0]:.2f}", f"{ours / theirs[0]:.2f}") if theirs else ("", "")
        rows.append((name, format_count(flops), f"{ours:.2f}", *comparison))
    print(f"CPU seconds to count one forward pass: the median of {arguments.rounds} interleaved rounds")
    print("\n".join(table(_HEADER, rows, _HEADER[:1])))
    return 0


def _models() -> Iterator[tuple[str, torch.nn.Module, torch.Tensor]]:
    import transformers

    image = torch.rand(1, 3, 224, 224)
    yield "ResNet-50", transformers.ResNetModel(transformers.ResNetConfig(return_dict=False)).eval(), image
    yield "ViT-B/16", transformers.ViTModel(transformers.ViTConfig(return_dict=False)).eval(), image
    with torch.device("meta"):
        llama, tokens = transformers.LlamaForCausalLM(transformers.LlamaConfig()), torch.arange(4096)[None]
    yield "Llama-7B, meta, 4,096 tokens", llama, tokens


def _count(counter: Any, model: torch.nn.Module, inputs: torch.Tensor) -> tuple[int, float]:
    start = time.process_time()
    analysis = counter.FlopCountAnalysis(model, inputs)
    flops = analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False).total()
    return flops, time.process_time() - start
