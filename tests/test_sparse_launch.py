"""Graphs, workspaces, large sizes and plans of select_runs and sparse_attention."""

import itertools

import pytest
import torch

import plait
from attention import GPU_BACKENDS, within_rounding
from harness import (
    BF16,
    FP8,
    SHARED_BYTES,
    TARGETS,
    Backend,
    captured,
    copied,
    ints,
    listed_kernels,
    shifted,
    tensors,
)
from sparse import (
    assert_attended,
    assert_selected,
    attend_call,
    check_attend,
    check_select,
    expected_output,
    expected_runs,
    run,
    select_call,
)

BACKENDS = GPU_BACKENDS
GPU = Backend("cuda")
MIXED = {"lengths": (900, 9, 65, 2500, 700), "tokens": [3, 0, 65, 150, 1], "spare_rows": 2}
OPERATIONS = {
    "select": (plait.select_runs, select_call, assert_selected),
    "attend": (plait.sparse_attention, attend_call, assert_attended),
}
each_operation = pytest.mark.parametrize("name", OPERATIONS)


@pytest.mark.gpu
@each_operation
def test_a_graph_replays_with_any_lengths_from_a_dirty_workspace(name):
    op, make_call, assert_right = OPERATIONS[name]
    call = make_call((4000, 4000, 4000), [2, 2, 2])
    live = copied(call, "cuda")
    size = plait.explain(op, **live).workspace_bytes
    workspace = torch.full((size,), 255, dtype=torch.uint8, device="cuda")
    graph = captured(lambda: op(**live, workspace=workspace))
    for lengths, offsets in [([4000, 1, 0], [0, 1, 2, 3]), ([7, 300, 3999], [0, 0, 5, 6])]:
        call |= {"seq_lens": ints(lengths), "cu_seqlens": ints(offsets)}
        for key, tensor in tensors(call).items():
            live[key].copy_(tensor)
        graph.replay()
        assert_right(call, live)


@pytest.mark.gpu
@each_operation
def test_a_wrong_max_query_len_costs_only_time(name):
    op, make_call, assert_right = OPERATIONS[name]
    call = make_call(**MIXED, max_query_len=1)
    assert_right(call, run(op, GPU, call))


@each_operation
def test_offsets_out_of_order_stay_inside_the_tensors(device, name):
    op, make_call, _ = OPERATIONS[name]
    call = make_call(**MIXED) | {"cu_seqlens": ints([0, 200, 0, 221, 5, 221])}
    rows = len(call["out"])
    around = torch.full((3 * rows, *call["out"].shape[1:]), 7, dtype=call["out"].dtype)
    live = copied(call | {"out": around[rows : 2 * rows], "around": around}, device)
    around = live.pop("around")
    op(**live)
    assert (around[:rows] == 7).all() and (around[2 * rows :] == 7).all()


@pytest.mark.parametrize("blocks", [1, 7, 50, 1000])
def test_tiles_whole_or_in_any_number_of_parts(backend, blocks):
    check_attend(backend, attend_call(**MIXED), blocks=blocks, part_keys=1)
    check_attend(backend, attend_call((900,), 4), blocks=blocks, part_keys=1)


@pytest.mark.parametrize("fault", [None, "repeated", "ahead"])
def test_a_lone_token_with_a_full_list(backend, fault):
    """Such a list is taken as it is, if it has no fault."""
    call = attend_call((901, 3000, 700), top_k=160)
    if fault:
        call["runs"][:, 150] = call["runs"][:, 3] if fault == "repeated" else ints([225, 750, 900])
    check_attend(backend, call)


def test_a_union_wider_than_its_bitmap(backend):
    sizes = {"page_size": 1000, "run_length": 1, "top_k": 200, "noise": 1}
    check_attend(backend, attend_call((270000, 300), 3, 6, 1, **sizes))


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [MIXED, {"tokens": 19}, {}], ids=["mixed", "even", "decode"])
@pytest.mark.parametrize("scores_kib", [1, 100])
def test_tokens_in_chunks(batch, scores_kib):
    check_select(GPU, select_call(**batch), scores_kib=scores_kib)


@pytest.mark.parametrize("cache", [BF16, FP8], ids=str)
def test_a_reused_ring_gives_the_same_bits_every_time(backend, cache):
    query = FP8 if cache == FP8 else BF16
    call = attend_call(**MIXED, heads=24, head_dim=256, top_k=100, cache=cache, query=query)
    live = run(plait.sparse_attention, backend, call)
    first = live["out"].clone()
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(1000):
        differences += (backend.run(plait.sparse_attention, live) != first).any()
    assert differences == 0


@pytest.mark.parametrize("packed", [False, True])
def test_very_many_sequences(device, packed):
    which = torch.randint(5, (66000 if device == "cuda" else 1100,))
    offsets = {"cu_seqlens": torch.arange(len(which) + 1)} if packed else {}

    def repeated(op, few):
        names = {"q", "page_table", "seq_lens", "runs", "gate", "out"} & few.keys()
        many = few | {name: few[name][which] for name in names} | offsets
        return op(**copied(many, device)).cpu()

    few = select_call((3, 0, 17, 40, 90), top_k=3)
    assert torch.equal(repeated(plait.select_runs, few), expected_runs(few)[which])
    few = attend_call((3, 0, 17, 40, 90), heads=6, kv_heads=1, top_k=3)
    out = repeated(plait.sparse_attention, few)
    within_rounding(BF16)(out, expected_output(few)[which], "out")


@each_operation
def test_pages_more_than_2_to_the_32_bytes_apart(device, name):
    op, make_call, assert_right = OPERATIONS[name]
    call = make_call((300,), 4, page_size=300)
    call["k_cache"][2] = call["k_cache"][call["page_table"][0, 0]].clone()
    if "v_cache" in call:
        call["v_cache"][2] = call["v_cache"][call["page_table"][0, 0]].clone()
    call["page_table"][0, 0] = 2
    live = copied(call, device)
    near = live["k_cache"]
    strides = (2**30 + 256, *near.stride()[1:])
    far = torch.empty_strided(near.shape, strides, dtype=near.dtype, device=device).copy_(near)
    op(**live | {"k_cache": far})
    assert_right(call, live)


def blank(dtype, *shape, shift=0):
    """It takes no memory."""
    return shifted(torch.zeros(shape[-1]).to(dtype), shift).expand(shape)


def shaped(name, batch, tokens, heads, head_dim, top_k, dtype=BF16, shift=0, columns=1024):
    call = {
        "q": blank(dtype, batch, tokens, heads, head_dim),
        "page_table": ints([0]).expand(batch, columns),
        "seq_lens": ints([0]).expand(batch),
        "run_length": 4,
    }
    if name == "select":
        return call | {"k_cache": blank(dtype, 2, 64, head_dim, shift=shift), "top_k": top_k}
    cache = blank(dtype, 2, 64, 1, head_dim, shift=shift)
    runs = ints([0]).expand(batch, tokens, top_k)
    return call | {"k_cache": cache, "v_cache": cache, "runs": runs}


@each_operation
@pytest.mark.parametrize("target", TARGETS)
def test_every_plan_fits_its_device_and_is_on_the_fast_path(name, target):
    sizes = (1, 3, 40), (1, 4, 12, 16, 64), (16, 64, 128, 176, 256), (1, 512, 4096), (BF16, FP8)
    for size in itertools.product(*sizes):
        plan = plait.explain(OPERATIONS[name][0], **shaped(name, 2, *size), target=target)
        assert plan.shared_bytes <= SHARED_BYTES[target]
        assert not plan.notes


@each_operation
def test_a_slower_path_is_named(name):
    call = shaped(name, 1, 1, 4, 128, 512, shift=1)
    assert "not aligned" in plait.explain(OPERATIONS[name][0], **call, target="sm_90").notes[0]


@each_operation
def test_the_workspace_does_not_grow_with_queries_times_keys(name):
    def size(tokens, columns):
        call = shaped(name, 1, tokens, 4, 128, 512, columns=columns)
        return plait.explain(OPERATIONS[name][0], **call, target="sm_90").workspace_bytes

    assert size(2048, 1 << 10) == size(8192, 1 << 14) <= 128 << 20


@each_operation
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_traffic_picks_from_the_listed_kernels(name, target):
    op = OPERATIONS[name][0]
    listed = listed_kernels(op, shaped(name, 1, 1, 12, 128, 512), target)
    for batch, tokens, shift, columns in itertools.product(
        (1, 16, 600), (1, 4, 9, 40), (0, 1), (2, 40, 4096)
    ):
        call = shaped(name, batch, tokens, 12, 128, 64, shift=shift, columns=columns)
        assert listed_kernels(op, call, target) == listed
