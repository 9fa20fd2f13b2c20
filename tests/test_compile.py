"""Compiles every kernel template for sm_90, and a sample for the other architectures."""

import dataclasses
import re
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy
import pytest
import torch

import attention
import delta_rule
import layers
import logs
import plait
import pools
import sparse
import ssd
import ssu
import test_append_kv as append_kv
import test_conv_prefill as conv_prefill
import test_conv_update as conv_update
import test_copy_states as copy_states
import test_delta_rule_prefill as delta_prefill
import test_delta_rule_update as delta_update
import test_gated_rms_norm as norm
import test_reset_states as reset_states
from harness import BF16, F16, F32, FP8, INT8, TARGETS, ints, shifted, tensors
from plait._native import instead_of_running, library
from test_small_states import SEED, stored_as

SOURCE = Path(__file__).parents[1] / "src"
#: A KernelTemplate's header, as its folder and stem.
TEMPLATE = r'"(?!device/)[\w/]*?(\w+/\w+)\.cuh"'
#: The opcodes that nvdisasm calls HGMMA and WARPGROUP, which is a wgmma's fence or wait.
WGMMA, FENCE_OR_WAIT = 0x1F0, 0x1C5
EARLY = {"enable_pdl": True, "early_state_load": True}
#: Of the calls with a log: heads, head_dim, dstate and groups.
SHAPE = (4, 64, 128, 2)


@dataclasses.dataclass
class Case:
    op: Callable
    make_call: Callable
    #: Those of the kernels that the call launches.
    templates: set
    targets: list


CASES = {}


def add(name, op, make_call, templates, on=(90,)):
    assert name not in CASES
    CASES[name] = Case(op, make_call, set(templates), [f"sm_{arch}" for arch in on])


def with_log(call, family):
    return call | {"log": logs.new_log(3, SHAPE, recurrence=family.recurrence)}


def misaligned(call, *names):
    return call | {name: shifted(call[name]) for name in names}


def add_attention():
    def case(name, make_call, on=(90,), first="stream"):
        templates = [f"paged_attention/{first}", "paged_attention/merge"]
        add(f"attention, {name}", attention.op, make_call, templates, on)

    make = attention.make_call
    case("decode", make, (90, 100))
    # sm_89 is the first with an instruction that widens fp8.
    case("every argument", attention.every_argument, (80, 89, 120))
    case("every argument, wgmma", attention.every_argument, first="prefill")
    case("8 bits, odd rows", partial(make, head_dim=72, cache=INT8, query=FP8, output=FP8))
    case("wgmma", partial(make, tokens=20, head_dim=128))
    case("wgmma from fp8", partial(make, tokens=20, head_dim=128, cache=FP8))
    case("wgmma, long heads", partial(make, tokens=20, head_dim=256))
    for cache in (BF16, FP8):
        long_queries = partial(make, tokens=40, head_dim=256, cache=cache)
        case(f"wgmma, long queries, {cache}", long_queries, first="prefill")
    add("append_kv", append_kv.op, append_kv.by_table, ["append_kv/simple"], (80, 90, 120))


def add_sparse_attention():
    def select(name, make_call, on=(90,)):
        templates = ["select_runs/score", "select_runs/pick"]
        add(f"select_runs, {name}", plait.select_runs, make_call, templates, on)

    def attend(name, make_call, on=(90,)):
        templates = ["sparse_attention/gather", "sparse_attention/merge"]
        add(f"sparse attention, {name}", plait.sparse_attention, make_call, templates, on)

    select("decode", sparse.select_call, (80, 90))
    select("fp8, odd rows", partial(sparse.select_call, (90,), 20, 3, 40, dtype=FP8), (89, 120))
    qwen = partial(sparse.attend_call, (90,), heads=24, head_dim=256)
    attend("wgmma", partial(qwen, tokens=20))
    attend("fp8", partial(qwen, cache=FP8), (80, 90, 120))


def add_mamba_prefill():
    def case(algorithm, name, make_call, on=(90,)):
        op, template = partial(ssd.op, algorithm=algorithm), f"ssd_prefill/{algorithm}"
        add(f"mamba prefill, {algorithm}, {name}", op, make_call, [template], on)

    odd = partial(ssd.make_call, [4096], 4, 80, 96, inputs=F16, state=BF16, gated=True)
    case("sequential", "odd sizes", odd, (80, 90))
    case("mma", "cut", odd, (80, 90, 120))
    case("wgmma", "cut", partial(ssd.make_call, [2100], heads=64))
    case("wgmma", "two units", partial(ssd.make_call, [64] * 8, heads=64, state=BF16))
    case("wgmma", "no TMA", lambda: misaligned(odd(), "x", "initial_states"))


def add_delta_prefill():
    def case(name, make_call, stems, on=(90,)):
        templates = [f"gated_delta_rule_prefill/{stem}" for stem in stems]
        op = partial(delta_prefill.op, algorithm=stems[0].removeprefix("kda_"))
        add(f"delta prefill, {stems[0]}, {name}", op, make_call, templates, on)

    make, qwen, small = delta_prefill.make_call, (16, 32, 128, 128), (1, 2, 64, 64)
    case("KDA", partial(make, shape=(1, 2, 40, 24), gates="kda"), ["sequential"], (80, 90))
    case("cut", partial(make, [4096], gates="kda bounded"), ["kda_wgmma", "state_passing"])
    case(
        "fp16",
        partial(make, shape=(1, 2, 72, 24), gates="kda", inputs=F16),
        ["kda_mma"],
        (80, 90, 120),
    )
    case("cut", partial(make, [2100], small), ["mma", "state_passing"], (80, 100))
    case("fp16", partial(make, shape=small, inputs=F16), ["mma"], (89, 90))
    case("cut", partial(make, [4096], qwen), ["wgmma", "state_passing"])
    case("two units", partial(make, [64] * 8, qwen, initial_states=None), ["wgmma"])
    case("two solvers", partial(make, shape=small), ["wgmma"])


def mamba_drafts():
    table = ints([[0, 1, 2]])
    call = ssu.make_ragged([3], head_dim=72, dstate=96, state=F16, gated=True)
    tables = ["state_batch_indices", "dst_state_batch_indices", "retrieve_parent_token"]
    call |= dict.fromkeys(tables, table) | {"num_accepted_tokens": ints([1])}
    return ssu.with_snapshots(call, 1, 3)


def add_steps():
    def mamba(algorithm, name, make_call, on=(90,)):
        op, template = partial(ssu.op, algorithm=algorithm), f"selective_state_update/{algorithm}"
        add(f"mamba step, {algorithm}, {name}", op, make_call, [template], on)

    def delta(name, make_call, on=(90,)):
        templates = ["gated_delta_rule_update/simple"]
        add(f"delta step, {name}", delta_update.op, make_call, templates, on)

    early = partial(ssu.make_call, state=BF16, **EARLY)
    mamba("simple", "early load", early, (80, 89, 90, 100, 120))
    mamba("vertical", "early load", early, (90, 100))
    mamba("horizontal", "early load", early, (90, 120))
    for algorithm in ("simple", "vertical", "horizontal"):
        mamba(algorithm, "drafts", mamba_drafts)
        mamba(
            algorithm,
            "pads",
            partial(early, state_batch_indices=ints([0, -1, 2]), pad_reads_zero=True),
        )
    mamba(
        "simple", "Mamba-1", partial(ssu.make_call, head_dim=5, dstate=7, inputs=F32, mamba1=True)
    )
    mamba("simple", "int8", lambda: stored_as(ssu.make_call(), INT8) | SEED, (80, 90))
    delta("early load", partial(delta_rule.make_scenario, "early load"), (80, 90, 120))
    delta("every argument", partial(delta_update.every_argument, transposed=True))


def logged_step(family, batch, tokens, state):
    call = family.make_call((1, tokens), SHAPE, slots=3, state=state)
    if tokens > 1:
        call["num_accepted_tokens"] = ints([1] * batch)
    for name, value in tensors(call).items():
        if value.shape[:2] == (1, tokens):
            call[name] = value.expand(batch, *value.shape[1:])
    return with_log(call | {"state_batch_indices": ints([0] * batch), "out": None}, family)


def logged_layer(family, tokens, **options):
    heads, head_dim, dstate, groups = SHAPE
    if family is logs.Mamba2:
        return with_log(layers.Mamba2.make_call((3, tokens), SHAPE, **options), family)
    gates, shape = "kda" if family is logs.Kda else "raw", (groups, heads, dstate, head_dim)
    return with_log(layers.DeltaRule.make_call((3, tokens), shape, gates=gates, **options), family)


def flushed(family):
    state = torch.zeros(3, *SHAPE[:3])
    return with_log({"state": state, "state_batch_indices": ints([0])}, family)


def add_layer(name, layer, algorithm, make_call, on=(90,)):
    templates = [f"{layer.op.__name__}/fused", *(["layer/finish"] if algorithm == "split" else [])]
    op = partial(layer.op, algorithm=algorithm)
    add(f"fused layer, {algorithm}, {name}", op, make_call, templates, on)


def add_layers():
    for layer, algorithm, scenario, on in [
        (layers.Mamba2, "split", "vllm verify", (80, 90)),
        (layers.Mamba2, "cluster", "early load", (90, 100)),
        (layers.DeltaRule, "split", "early load", (80, 90)),
        (layers.DeltaRule, "cluster", "sglang tree", (90,)),
    ]:
        make_call = partial(layers.make_scenario, layer, scenario)
        add_layer(layer.__name__, layer, algorithm, make_call, on)


def add_logs():
    for family, elsewhere, with_clusters in zip(
        logs.FAMILIES, (89, 80, 100), (120, 100, 120), strict=True
    ):
        name, on = f"{family.recurrence} log", (90, elsewhere)
        template = [f"{family.op.__name__}/simple"]
        # So many states are also prefetched by TMA.
        add(f"{name}, step", family.op, partial(logged_step, family, 2048, 1, F32), template, on)
        add(f"{name}, drafts", family.op, partial(logged_step, family, 3, 4, BF16), template)
        add(f"{name}, flush", plait.flush, partial(flushed, family), ["flush/simple"], on)
        layer = layers.Mamba2 if family is logs.Mamba2 else layers.DeltaRule
        make_call = partial(logged_layer, family, 1, **EARLY)
        add_layer(name, layer, "cluster", make_call, (90, with_clusters))
        add_layer(name, layer, "split", partial(logged_layer, family, 4, state=BF16))


def pool_call(spec, tokens=1, **options):
    model = pools.Model(spec)
    pool = plait.Pool([model.layer], 3, max_tokens=tokens, **options)
    inputs = model.inputs(model.tokens(3, tokens))
    return {"self": model.layer, "pool": pool, "state_batch_indices": ints([0, 1, 2])} | inputs


def add_pool_steps():
    def case(family, state_format, tokens, algorithm, on=(90,), tree=False, **changes):
        spec = dataclasses.replace(pools.Spec(family, *SHAPE), **changes)
        parents = {"retrieve_parent_token": ints([[-1] * tokens] * 3)} if tree else {}
        add(
            f"pool step, {algorithm}, {spec}, {state_format}, {tokens} tokens",
            partial(plait.Layer.step, algorithm=algorithm, **parents),
            partial(pool_call, spec, tokens, state_format=state_format),
            ["layer_step/logged", *(["layer_step/finish"] if algorithm == "split" else [])],
            on,
        )

    case("mamba2", "float32", 1, "cluster", (90, 120))
    case("mamba2", "byte_planes", 4, "split", (80, 90))
    case("delta_rule", "byte_planes", 1, "cluster", (90, 100))
    case("delta_rule", "int16", 4, "cluster", tree=True)
    case("kda", "bfloat16", 1, "split", (89, 90))
    case("kda", "float16", 4, "split", head_dim=24, dstate=22, dtype=F32)


def add_pool_upkeep():
    def verb(name, vectors):
        def call():
            pool = pool_call(pools.Spec("mamba2"))["pool"]
            getattr(pool, name)(*[ints([0])] * vectors)

        add(f"pool, {name}", call, dict, [f"pool_{name}/simple"], (80, 90))

    def prefill():
        call = pool_call(pools.Spec("delta_rule", interleaved=True))
        call |= {name: call[name][:, 0] for name in ("projection", "ba")}
        plait.Layer.prefill(**call, query_start_loc=ints([0, 1, 2, 3]), algorithm="sequential")

    verb("accept", 2), verb("copy", 2), verb("settle", 1)
    templates = [f"layer_prefill/{stem}" for stem in ("gather", "slots", "pads")]
    templates += ["causal_conv1d_prefill/tiled", "gated_delta_rule_prefill/sequential"]
    add("pool, prefill", prefill, dict, [*templates, "gated_rms_norm/simple"])


def add_the_rest():
    update, tiled = ["causal_conv1d_update/simple"], ["causal_conv1d_prefill/tiled"]
    for name, on in [("vllm verify", (80, 90, 120)), ("sglang tree", (90,))]:
        add(f"conv, {name}", conv_update.op, partial(conv_update.make_scenario, name), update, on)
    checkpoints = partial(conv_prefill.make_scenario, "checkpoints")
    add("conv prefill", conv_prefill.op, checkpoints, tiled, (80, 90, 100))
    add("conv prefill, along tokens", conv_prefill.op, partial(checkpoints, True), tiled)
    add("norm", norm.op, norm.make_call, ["gated_rms_norm/simple"], (80, 90, 100))
    large = partial(norm.make_call, (1, 4099), weights=F32)
    add("norm, a block to a group", norm.op, large, ["gated_rms_norm/simple"])
    add("copy_states", copy_states.op, copy_states.make_call, ["copy_states/simple"])
    add("reset_states", reset_states.op, reset_states.make_call, ["reset_states/simple"], (80, 90))
    source, copies = torch.zeros(2, 1, 16384, dtype=torch.uint8)
    add("floor", lambda: library.move_bytes(source, copies[:, None], None), dict, ["bench/floor"])


add_attention()
add_sparse_attention()
add_mamba_prefill()
add_delta_prefill()
add_steps()
add_layers()
add_logs()
add_pool_steps()
add_pool_upkeep()
add_the_rest()


def opcodes(cubin):
    """From the ELF file's executable section."""
    table, size, count = struct.unpack_from("<Q10xHH", cubin, 40)
    sections = (struct.unpack_from("<8xQ8xQQ", cubin, table + i * size) for i in range(count))
    ((start, length),) = [section for flags, *section in sections if flags & 4]
    return numpy.frombuffer(cubin[start : start + length], "<u8")[::2] & 0x1FF


@pytest.mark.parametrize(
    ("name", "target"), [(name, target) for name, case in CASES.items() for target in case.targets]
)
def test_compiles(name, target, tmp_path, monkeypatch):
    case = CASES[name]
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
    with instead_of_running("compile", target):
        case.op(**case.make_call())

    compiled, uses_wgmma = set(), False
    for entry in tmp_path.glob("*/*.kernel"):
        key, _, cubin = entry.read_bytes().partition(b"\0")
        assert target.encode() in key and cubin.startswith(b"\x7fELF")
        # As a bulk copy to a cluster's shared memory would, on sm_120.
        assert b"__cuda_syscall" not in cubin, "the kernel calls into the driver"
        compiled.update(re.findall(TEMPLATE, key.decode()))
        if target == "sm_90" and WGMMA in (code := opcodes(cubin)):
            # ptxas may quietly make each wgmma wait for the one before, which no result shows.
            # One that is issued alone has a fence and a wait of its own.
            assert (code == FENCE_OR_WAIT).sum() < (code == WGMMA).sum()
            uses_wgmma = True
    assert compiled == case.templates
    assert uses_wgmma or "wgmma" not in name


def test_the_cases_have_every_template_and_architecture():
    host_code = (path.read_text() for path in SOURCE.rglob("*") if path.suffix in (".h", ".cpp"))
    templates = {name for text in host_code for name in re.findall(TEMPLATE, text)}
    on_hopper = [case.templates for case in CASES.values() if "sm_90" in case.targets]
    assert set().union(*on_hopper) == templates
    assert {target for case in CASES.values() for target in case.targets} == set(TARGETS)
