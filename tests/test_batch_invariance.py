"""A sequence's bits alone and in a batch. The steps' own files test theirs, which need no mode."""

import functools
import itertools

import pytest
import torch

import attention
import layers
import plait
import pools
import sparse
import ssd
import test_delta_rule_prefill as delta_prefill
from harness import BF16, F16, F32, FP8, TARGETS, copied, ints, listed_kernels, run_python, tensors
from logs import new_log
from plait.compat.flashinfer import chunk_gated_delta_rule

PROMPTS = (70, 2300, 0, 900, *[3] * 70)
KEYS = (700, 4000, 101, *[40] * 100)
PREFILLS = {
    "mamba2": (ssd.op, ssd.make_call),
    "delta rule": (delta_prefill.op, delta_prefill.make_call),
    "kda": (delta_prefill.op, functools.partial(delta_prefill.make_call, gates="kda")),
}
prefills = pytest.mark.parametrize(("op", "make_call"), PREFILLS.values(), ids=PREFILLS)


@pytest.fixture
def invariant():
    plait.set_batch_invariant(True)
    yield
    plait.set_batch_invariant(False)


def alone(call, sequence, offsets, by_sequence):
    """The call for one of its sequences. Any other tensor with a row for each token is cut too."""
    cuts = dict.fromkeys(by_sequence, slice(sequence, sequence + 1))
    first, end = call[offsets][sequence : sequence + 2].tolist() if offsets else (sequence, None)
    for name, tensor in tensors(call).items():
        if name not in cuts and "cache" not in name and len(tensor) == len(call["out"]):
            cuts[name] = slice(first, first + 1 if end is None else end)
    own = {offsets: ints([0, end - first])} if offsets else {}
    return call | {name: call[name][cut] for name, cut in cuts.items()} | own, cuts


def differences(op, call, device, offsets, by_sequence, repeats=1):
    """The tensors in which one of the first four sequences has other bits alone."""
    together, found = copied(call, device), set()
    for _ in range(repeats):
        op(**together)
    for sequence in range(4):
        own, cuts = alone(call, sequence, offsets, by_sequence)
        own = copied(own, device)
        for _ in range(repeats):
            op(**own)
        for name, cut in cuts.items():
            mine, theirs = (t.float().nan_to_num(7) for t in (own[name], together[name][cut]))
            if not torch.equal(mine, theirs):
                found.add(name)
    return found


def attention_differences(device, tokens, **choices):
    """In fp16 and with many heads, or rounding the outputs would hide the order of a sum."""
    call = attention.make_call(KEYS, tokens, 32, **{"cache": F16, "query": F16} | choices)
    offsets = "cu_seqlens" if isinstance(tokens, list) else None
    return differences(attention.op, call, device, offsets, ("page_table", "seq_lens"))


@prefills
def test_prefill(invariant, device, op, make_call):
    states = ("initial_states", "final_states")
    call = make_call(PROMPTS)
    assert not differences(op, call, device, "query_start_loc", states)


@pytest.mark.parametrize("family", pools.FAMILIES)
def test_a_prompt_may_be_cut_at_any_multiple_of_64(invariant, device, family):
    model = pools.Model(pools.Spec(family, 4, 64, 128), device)
    tokens = model.tokens(1025)

    def prefilled(*lengths):
        pool = plait.Pool([model.layer], 1)
        out = [model.layer.prefill(pool, **model.inputs(part)) for part in tokens.split(lengths)]
        return torch.cat(out), pool.states[0]

    whole = prefilled(1025)
    for lengths in ((768, 257), (64, 896, 65)):
        assert all(map(torch.equal, prefilled(*lengths), whole))


@pytest.mark.parametrize(
    ("tokens", "choices"),
    [
        (None, {}),
        (4, {"cache": FP8, "tree": True, "sunk": True}),
        ([1, 3, 100, *[1] * 100], {"head_dim": 128}),
        ([1, 3, 100, *[1] * 100], {"head_dim": 256, "sliding_window": 600}),
    ],
    ids=["decode", "drafts", "mixed", "mixed window"],
)
def test_attention(invariant, device, tokens, choices):
    assert not attention_differences(device, tokens, **choices)


@pytest.mark.parametrize("tokens", [4, [1, 3, 100, *[1] * 100]], ids=["drafts", "mixed"])
def test_sparse_attention(invariant, device, tokens):
    offsets, by_sequence = "cu_seqlens" if tokens != 4 else None, ("page_table", "seq_lens")
    call = sparse.attend_call(KEYS, tokens, cache=F16)
    assert not differences(plait.sparse_attention, call, device, offsets, by_sequence)
    call = sparse.select_call(KEYS, tokens, exact=False)
    assert not differences(plait.select_runs, call, device, offsets, by_sequence)


def test_attention_is_right_in_the_mode(invariant, device):
    attention.check(attention.Backend(device), attention.every_argument())


def test_attention_needs_the_mode(device):
    assert "out" in attention_differences(device, None)


@pytest.mark.parametrize("state", [F32, BF16], ids=str)
@pytest.mark.parametrize("logged", [False, True], ids=["ordinary", "logged"])
@pytest.mark.parametrize(
    ("family", "shape"),
    [(layers.Mamba2, (8, 64, 128, 2)), (layers.DeltaRule, (2, 4, 128, 128))],
    ids=["mamba2", "delta rule"],
)
def test_fused_layers_need_no_mode(device, family, shape, logged, state):
    batch = 150 if device == "cuda" else 5
    call = family.make_call((batch,), shape, state=state)
    if logged:
        recurrence = "mamba2" if family is layers.Mamba2 else "delta_rule"
        call["log"] = new_log(batch, (*call["state"].shape[1:], 2), length=2, recurrence=recurrence)
    assert not differences(family.op, call, device, None, (), repeats=4)


@prefills
@pytest.mark.parametrize("target", TARGETS)
def test_every_prefill_is_one_listed_kernel_with_a_note(invariant, op, make_call, target):
    calls = [make_call(lengths) for lengths in ((1,), (4096,), (2,) * 200)]
    plans = [plait.explain(op, **call, target=target) for call in calls]
    assert {plan.kernel for plan in plans} == {plans[0].kernel}
    assert plans[0].kernel in listed_kernels(op, calls[1], target)
    assert all(plan.workspace_bytes == 0 and "batch-invariant" in plan.notes[-1] for plan in plans)


@pytest.mark.parametrize(
    ("op", "call"),
    [
        (ssd.op, lambda lengths: ssd.make_call(lengths, 16, groups=1)),
        (delta_prefill.op, lambda lengths: delta_prefill.make_call(lengths, (2, 8, 128, 128))),
    ],
    ids=["mamba2", "delta rule"],
)
def test_a_few_even_prompts_get_the_modes_plan_by_default(invariant, op, call):
    calls = [call(lengths) for lengths in ((1024,) * 8, (2048,) * 4, (4096,) * 2)]
    *even, _ = [plait.explain(op, **each, target="sm_90") for each in calls]
    plait.set_batch_invariant(False)
    *whole, cut = [plait.explain(op, **each, target="sm_90") for each in calls]
    assert [(p.kernel, p.grid, 0) for p in even] == [
        (p.kernel, p.grid, p.workspace_bytes) for p in whole
    ]
    assert cut.workspace_bytes > 0


def test_kda_sums_alike_whether_or_not_its_rows_are_aligned(invariant):
    """One token has no stride between tokens, so alone it is aligned where its batch is not."""
    for tokens in (1, 2):
        q, k, v, a = torch.ones(tokens, 516).bfloat16()[:, :512].unflatten(1, (4, 1, 128)).unbind(1)
        kernel = plait.explain(delta_prefill.op, q, k, v, log_alpha=a, target="sm_90").kernel
        assert (".bulk = true" in kernel) == (tokens == 1) and ".clustered = false" in kernel


@pytest.mark.parametrize("target", TARGETS)
def test_packed_attention_has_one_kernel(invariant, target):
    kernels = set()
    for batch, tokens in itertools.product((1, 20, 200), (1, 40)):
        call = attention.make_call((0,) * batch, [tokens] * batch)
        kernels.add(plait.explain(attention.op, **call, target=target).kernel)
    assert len(kernels) == 1


def test_flashinfers_argument_needs_the_mode(invariant):
    q, k, v = torch.randn(3, 5, 1, 8)
    call = {"q": q, "k": k, "v": v, "cu_seqlens": ints([0, 5])}
    assert torch.equal(
        chunk_gated_delta_rule(**call, batch_invariant=True), chunk_gated_delta_rule(**call)
    )
    plait.set_batch_invariant(False)
    with pytest.raises(ValueError, match=r"batch_invariant is True.*set_batch_invariant"):
        chunk_gated_delta_rule(**call, batch_invariant=True)


@pytest.mark.parametrize(
    ("value", "shown"),
    [("1", "True"), (None, "False"), ("yes", "PLAIT_BATCH_INVARIANT is 'yes'; expected 0 or 1")],
)
def test_the_environment_sets_the_mode(value, shown):
    source = """
        import plait
        try:
            print(plait.is_batch_invariant())
        except ValueError as error:
            print(error)
    """
    assert run_python(source, PLAIT_BATCH_INVARIANT=value).strip() == shown
