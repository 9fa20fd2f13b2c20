"""compute-sanitizer on every algorithm, with each tensor in an allocation of its own."""

import shutil

import pytest

from harness import run_python
from ssd import GPU_BACKENDS

DECODE = """
    import test_copy_states as copy
    import test_reset_states as reset
    from harness import BF16, Backend, ints, shifted
    from ssu import check, make_call, make_ragged, with_snapshots
    from test_ssu_memory import every_argument

    odd = make_call(head_dim=5, dstate=7, state=BF16, mamba1=True)
    calls = [
        make_call(head_dim=72, state=BF16, state_batch_indices=ints([2, 3, -1])),
        make_call(head_dim=80, dstate=96, enable_pdl=True, early_state_load=True),
        with_snapshots(make_call((2, 16), 6, 33, gated=True), 2, 16),
        make_ragged([16] * 4 + [0, 1], head_dim=24),  # 65 tokens
        make_call((9,), slots=3, cu_seqlens=ints([-4, 3, 3, 99])),
        every_argument(),
        odd | {"state": shifted(odd["state"])},
    ]
    for call in calls:
        check(Backend("cuda", "simple"), call)
        for algorithm in ("vertical", "horizontal"):
            check(Backend("cuda", algorithm, {"tiles": 3, "stages": 2}), call)
    reset.check("cuda", reset.make_call([5, 6, -1, 0], [0] * 4))
    copy.check("cuda", copy.make_call(((0, 1, 2), (3, 4, 5)), (0, 3), (2, 9)))
"""

PREFILL = """
    from ssd import GPU_BACKENDS, check, make_call
    from test_ssd_sequences import every_argument

    for call in [make_call([65]), make_call([500, 1], head_dim=72), every_argument()]:
        check(GPU_BACKENDS[{}], call)
"""

DELTA_PREFILL = """
    from test_delta_rule_prefill import GPU_BACKENDS, check, make_call, make_scenario

    for call in [make_call([65], (1, 1, 72, 120)), make_scenario("checkpoints", (1, 1, 64, 128))]:
        check(GPU_BACKENDS[{0}], call)
    check(GPU_BACKENDS[{0}], make_call([3, 330], (1, 1, 128, 128)))
"""

KDA_PREFILL = """
    from test_kda_prefill import CUT, PORTABLE, WHOLE, check, make_call

    check(WHOLE, make_call([170, 3], (1, 1, 72, 120), gates="kda"))
    for backend in (WHOLE, CUT, PORTABLE):
        check(backend, make_call([3, 330], (1, 1, 128, 128), gates="kda"))
"""

ATTENTION = """
    import test_append_kv as append
    from attention import GPU_BACKENDS, SPLIT, check, every_argument, make_call
    from harness import FP8

    backend = GPU_BACKENDS[{}]
    check(backend, make_call((65, 0, 1500)), **SPLIT)
    check(backend, make_call((65, 1200), head_dim=72, cache=FP8, page_size=1), blocks=2)
    check(backend, every_argument(), blocks=3)
    check(backend, make_call((65, 300), [1, 20], head_dim=256), blocks=2)
    check(backend, make_call((65, 900), [1, 70], head_dim=256), **SPLIT, blocks=4)
    append.check("cuda", append.by_table((3, 5), (18, 2, 50)))
"""

SPARSE_ATTENTION = """
    import torch
    from attention import GPU_BACKENDS
    from harness import FP8, Backend
    from sparse import attend_call, check_attend, check_select, select_call

    backend, mixed = GPU_BACKENDS[{0}], {{"lengths": (65, 900), "tokens": [1, 21], "spare_rows": 1}}
    check_attend(backend, attend_call((65, 0, 900), top_k=100), blocks=8)
    check_attend(backend, attend_call((65, 900), 4, 24, 2, 256, cache=FP8, query=FP8), blocks=2)
    poisoned = attend_call(**mixed)
    poisoned["v_cache"][poisoned["page_table"][1, 28], 3] = torch.nan
    check_attend(backend, poisoned, blocks=5)
    check_select(Backend("cuda"), select_call(**mixed) if {0} else select_call((65, 0, 1900)))
"""

NORM = """
    from harness import F32, Backend
    from test_gated_rms_norm import check, make_call

    for size in (5, 72, 1288):
        check(Backend("cuda"), make_call((3, size), weights=F32))
"""

DELTA_RULE_AND_CONV = """
    import delta_rule
    import test_conv_prefill as prefill
    import test_conv_update as update
    import test_delta_rule_update as step
    from harness import BF16, Backend

    gpu = Backend("cuda")
    step.check(gpu, delta_rule.make_scenario("vllm verify", state=BF16, transposed=True))
    step.check(gpu, step.every_argument(shape=(2, 6, 200, 24)))
    for name in ("vllm verify", "sglang tree"):
        update.check(gpu, update.make_scenario(name))
    for transposed in (False, True):
        for name in ("one sequence", "checkpoints", "clamped offsets"):
            prefill.check(gpu, prefill.make_scenario(name, transposed))
"""

LAYER = """
    from layers import DeltaRule, Mamba2, make_scenario
    from test_layer_steps import BACKENDS, check

    backend = BACKENDS[{}]
    if backend.available:
        check(backend, Mamba2, make_scenario(Mamba2, "vllm verify", shape=(9, 72, 20, 1)))
        check(backend, DeltaRule, make_scenario(DeltaRule, "sglang tree", interleaved=True))
        check(backend, DeltaRule, make_scenario(DeltaRule, "sentinel slots"))
        check(backend, Mamba2, Mamba2.make_call((2,), (2, 8, 16, 2)))  # One block to a cluster.
"""

DEFERRED = """
    import test_pool_lives as lives
    import test_small_states as small
    from harness import BF16, INT8, Backend, ints
    from logs import FAMILIES, Pool

    family = FAMILIES[{0}]
    for tiles in (1, 3):
        backend = Backend("cuda", tuning={{"tiles": tiles, "l2_prefetch": 1}})
        pool = Pool(backend, family, (6, 24, 72, 2), 2, 5, state=BF16)
        for _ in range(3):
            pool.step([1, 0], [3, 2], retrieve_parent_token=ints([[-1, 0, 0]] * 2))
    pool.flush([0, 1])
    engine = lives.Engine(Backend("cuda"), list(lives.LAYERS)[{0}])
    for action in (engine.trees, engine.trees, engine.trees, engine.copy, engine.reuse):
        action([4, 0])
    small.test_a_step_stores_a_neighbour_of_each_value(Backend("cuda"), family, INT8, True)
"""

POOL = """
    from pools import Engine
    from test_pool_forms import FORMS, converse

    spec, options = FORMS[{}]
    engine = Engine(spec, "cuda", max_tokens=4, **options)
    converse(engine)
    engine.step([1, 0], [4, 3], [[-1, 0, 0, 1], [-1, -1, 1, 0]])
    engine.copy([1], [3])
    engine.accept([1, 3], [2, 3], [[0, 2, -1], [0, 1, 3]])
    engine.clear([0])
    engine.settle([0, 1, 3])
"""
PROGRAMS = (
    {
        "decode": DECODE,
        "norm": NORM,
        "kda-prefill": KDA_PREFILL,
        "delta-rule-and-conv": DELTA_RULE_AND_CONV,
    }
    | {f"pool-{i}": POOL.format(i) for i in (0, 1, 3, 4, 5)}
    | {f"layer-{i}": LAYER.format(i) for i in (1, 2)}
    | {f"deferred-{i}": DEFERRED.format(i) for i in range(3)}
    | {f"delta-prefill-{i}": DELTA_PREFILL.format(i) for i in range(4)}
    | {f"attention-{i}": ATTENTION.format(i) for i in (0, 1)}
    | {f"sparse-attention-{i}": SPARSE_ATTENTION.format(i) for i in (0, 1)}
    | {f"prefill-{backend}": PREFILL.format(i) for i, backend in enumerate(GPU_BACKENDS)}
)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("tool", "verdict"),
    [("memcheck", "ERROR SUMMARY: 0 errors"), ("racecheck", "(0 errors, 0 warnings)")],
)
@pytest.mark.parametrize("program", PROGRAMS)
def test_clean_under(tool, verdict, program):
    # A thread's first call asks for the current device, and is rightly told that it has none.
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--report-api-errors=no"]
    assert verdict in run_python(
        PROGRAMS[program], under=sanitizer, PYTORCH_NO_CUDA_MEMORY_CACHING=1
    )
