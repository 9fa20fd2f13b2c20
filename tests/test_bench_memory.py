"""What a row of `plait bench` says that it needs, against the tensors that it then holds."""

import importlib
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from plait._cli import _parser
from plait.bench import measure, scan, timing


class PeakBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.live[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize(
    "arguments",
    [
        "decode --model granite-4-small-tp8 --batch 40 --state bf16",
        "decode --model granite-4-small-tp8 --batch 2 --tokens 16 --state fp32",
        "delta-decode --model qwen3.5-122b-tp8 --batch 9 --tokens 3 --state bf16",
        "layer --model granite-4-small-tp8 --batch 20 --tokens 2 --state bf16",
        "deferred --model qwen3.5-122b-tp8 --batch 30 --state bf16",
        "pool --model qwen3.5-122b-tp8 --batch 12 --state byte_planes --length 2",
        "prefill --model granite-4-small-tp8 --length 2000",
        "prefill --model granite-4-small-tp8 --batch 30 --length 9",
        "delta-prefill --model qwen3.5-122b-tp8 --length 1000",
        "delta-prefill --model kimi-linear --batch 4 --length 100",
        "conv --model granite-4-350m --batch 3 --length 500",
        "norm --model granite-4-350m --tokens 900",
        "attention --model granite-4-350m --length 3000 --batch 1 --tokens 20 --cache bf16",
        "attention --model granite-4-350m --length 1 --batch 50 --cache fp8",
    ],
)
def test_a_rows_estimate_is_near_its_peak(arguments, monkeypatch):
    monkeypatch.setattr(timing, "_WORKING_SET_BYTES", 1)
    monkeypatch.setattr(timing, "_REPLAYS", 1)
    monkeypatch.setattr(scan, "_FLOOR_ELEMENTS", 1 << 12)
    options = _parser().parse_args(["bench", "--op", *arguments.split()])
    module = importlib.import_module(f"plait.bench.{options.op.replace('-', '_')}")
    row = module.rows(options, False)[-1]
    with PeakBytes() as held:
        measure.measure(row, torch.device("cpu"), peers=False)
    assert 0.95 * held.peak < row.bytes_needed(False) < 1.3 * held.peak
