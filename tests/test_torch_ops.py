"""Every operation under torch.compile, as an operator, and with gradients on."""

import inspect

import pytest
import torch
import torch._inductor.config
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import attention
import delta_rule
import layers
import plait
import plait.torch_ops
import sparse
import ssd
import ssu
import test_append_kv
import test_conv_prefill
import test_conv_update
import test_delta_rule_prefill
import test_gated_rms_norm
from harness import (
    BF16,
    INT8,
    assert_same_bytes,
    copied,
    ints,
    replayed,
    run_python,
    tensors,
)
from listing import METHODS
from logs import new_log
from plait._native import library
from plait._schemas import PARAMETERS
from plait.bench.reference import quantized
from steps import SNAPSHOTS

SHAPE = (4, 16, 32, 2)  # Heads, head_dim, dstate and groups.
DELTA_SHAPE = (2, 4, 32, 16)
NO_GRADIENTS = "plait is for inference and has no gradients"


def with_slots(call):
    return call | {"state_batch_indices": torch.arange(len(call["state"])).flip(0)}


def with_scales(call):
    """Two drafts on an int8 state, with every kind of snapshot."""
    state, scale = quantized(call["state"], INT8)
    shape = (len(state), 2, *state.shape[1:])
    call = call | {"state": state, "state_scale": scale, "rand_seed": torch.tensor([7])}
    call[SNAPSHOTS] = torch.zeros(shape, dtype=INT8)
    call["intermediate_state_scales"] = torch.zeros(shape[:-1])
    if "conv_state" in call:
        call[layers.WINDOWS] = torch.zeros(*shape[:2], call["conv_state"].shape[1], 3, dtype=BF16)
    return call


def with_log(call):
    recurrence = "mamba2" if "A" in call else "delta_rule"
    return with_slots(call) | {"log": new_log(len(call["state"]), SHAPE, recurrence=recurrence)}


def with_checkpoints(call, states):
    """Of two sequences."""
    return call | {
        "initial_states": states,
        "final_states": torch.zeros_like(states),
        "checkpoint_offsets": ints([3, 7]),
        "checkpoint_indices": ints([1, 0]),
        "checkpoint_states": torch.zeros_like(states),
        "query_start_loc": ints([0, 5, len(call["out"])]),
    }


def logged(n):
    call = with_log(ssu.make_call((n,), *SHAPE))
    plait.selective_state_update(**call)
    return {name: call[name] for name in ("state", "log", "state_batch_indices")}


def scaled_and_logged(n):
    call = logged(n)
    return call | dict(zip(("state", "state_scale"), quantized(call["state"], INT8), strict=True))


def copies(n):
    call = logged(n + 1)
    pools = {"pools": call["state"], "logs": call["log"], "conv_pools": torch.randn(n + 1, 6, 3)}
    call["log"][0].zero_()
    return pools | {"src_indices": ints([n]), "dst_indices": ints([0])}


def resets(n):
    call = scaled_and_logged(n)
    call["ssm_states"], call["state_indices"] = call.pop("state"), call.pop("state_batch_indices")
    return call | {"conv_states": torch.randn(n, 6, 3), "has_initial_states": torch.arange(n) == 1}


_STEPS = {
    "selective_state_update": lambda lead: ssu.make_call(lead, *SHAPE, dt_limit=(0.1, 0.9)),
    "gated_delta_rule_update": lambda lead: delta_rule.make_call(lead, DELTA_SHAPE),
    "mamba2_layer_step": lambda lead: layers.Mamba2.make_call(lead, SHAPE),
    "gated_delta_rule_layer_step": lambda lead: layers.DeltaRule.make_call(lead, DELTA_SHAPE),
}
#: Each makes a call whose batch or length grows with n. An operation's calls write all that it can.
CALLS = {
    **{f"{op}:scales": lambda n, f=f: with_scales(f((n, 2))) for op, f in _STEPS.items()},
    **{f"{op}:log": lambda n, f=f: with_log(f((n,))) for op, f in _STEPS.items()},
    "causal_conv1d_update": lambda n: test_conv_update.make_call(
        (n, 2), 24, intermediate_states_buffer=torch.zeros(n, 2, 24, 3, dtype=BF16)
    ),
    "causal_conv1d_prefill": lambda n: with_checkpoints(
        test_conv_prefill.make_call(9 * n, 24), torch.randn(2, 24, 3).to(BF16)
    ),
    "ssd_prefill": lambda n: with_checkpoints(
        ssd.make_call((9 * n,), *SHAPE, gated=True), torch.randn(2, *SHAPE[:3])
    ),
    "gated_delta_rule_prefill": lambda n: with_checkpoints(
        test_delta_rule_prefill.make_call((9 * n,), DELTA_SHAPE), torch.randn(2, *SHAPE[:3])
    ),
    "gated_rms_norm": lambda n: test_gated_rms_norm.make_call((n, 48), group_size=16),
    "paged_attention": lambda n: attention.make_call(
        (40,) * n, k_scale=0.5, v_scale=torch.tensor([0.5, 2.0]), sunk=True, sliding_window=33
    ),
    "append_kv": lambda n: test_append_kv.make_call(
        (n,), BF16, slot_mapping=torch.arange(n) * 7, k_scale=torch.tensor([0.5, 2.0]), v_scale=3.0
    ),
    "select_runs": lambda n: sparse.select_call((300,) * n, page_size=80),
    "sparse_attention": lambda n: sparse.attend_call(
        (40,) * n, top_k=6, k_scale=0.5, v_scale=torch.tensor([0.5, 2.0])
    ),
    "flush": scaled_and_logged,
    "copy_states": copies,
    "reset_states": resets,
}
OPERATIONS = list(dict.fromkeys(case.partition(":")[0] for case in CALLS))
pytestmark = pytest.mark.usefixtures("quick_inductor")
every_case = pytest.mark.parametrize("case", CALLS)


def function_of(case):
    """Takes a call. One tensor stands for each of the lists of `copy_states`."""
    op = getattr(plait, case.partition(":")[0])
    lists = ("pools", "conv_pools", "logs")
    return lambda call: op(**{name: [v] if name in lists else v for name, v in call.items()})


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def assert_as_eager(function, other, call, device):
    """The two return, and write, the same bits."""
    expected, live = copied(call, device), copied(call, device)
    result, expected_result = other(live), function(expected)
    torch.testing.assert_close(result, expected_result, rtol=0, atol=0)
    assert_same_bytes(expected, live)


def operator_arguments(case, call):
    """The operator that tracing would record for this call, and its arguments."""
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            seen.append((operator, args))

    with pytest.MonkeyPatch.context() as patch, Recorder():
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        function_of(case)(call)
    ((operator, given),) = seen
    dropped = operator._schema.arguments[len(given) :]
    return operator, (*given, *(argument.default_value for argument in dropped))


def changed(before, after):
    def bits(tensor):
        return tensor.cpu().flatten().contiguous().view(torch.uint8)

    return {n for n, t in tensors(before).items() if not torch.equal(bits(t), bits(after[n]))}


def test_every_operation_has_calls_here():
    public = {name: getattr(plait, name) for name in plait.__all__}
    with_tensors = {
        name
        for name, function in public.items()
        if hasattr(library, name) and len(inspect.signature(function).parameters) > 2
    }
    assert with_tensors == set(OPERATIONS)
    methods = {f"{owner.__name__.lower()}_{name}" for owner in METHODS for name in METHODS[owner]}
    assert methods == set(PARAMETERS) - with_tensors  # test_pool_torch.py has theirs.


@every_case
def test_a_compiled_call_is_the_eager_one(device, case):
    function = function_of(case)
    assert_as_eager(function, compiled(function), CALLS[case](3), device)


@pytest.mark.parametrize("case", [case for case in CALLS if not case.endswith(":scales")])
def test_one_graph_serves_every_size(device, case):
    function = function_of(case)
    dynamic = compiled(function, dynamic=True)
    for n, stance in ((13, "default"), (21, "fail_on_recompile")):
        call = CALLS[case](n)
        call.pop("out", None)
        with torch.compiler.set_stance(stance):
            assert_as_eager(function, dynamic, call, device)


# opcheck makes dense copies of the arguments, and with a log that operation needs A's stride 0.
@pytest.mark.parametrize("case", [case for case in CALLS if case != "selective_state_update:log"])
def test_opcheck(device, case):
    call = CALLS[case](3)
    for tensor in tensors(call).values():
        if tensor.isnan().any():  # It would differ from itself.
            tensor.nan_to_num_()
    torch.library.opcheck(*operator_arguments(case, copied(call, device)))


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_declared_writes_are_those_that_happen(device, name):
    written = set()
    for case in (case for case in CALLS if case.partition(":")[0] == name):
        call = CALLS[case](3)
        live = copied(call, device)
        function_of(case)(live)
        written |= changed(call, live)
    arguments = getattr(torch.ops.plait, name).default._schema.arguments
    declared = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
    assert declared - {"workspace"} == written
    assert ("workspace" in declared) == ("workspace" in [a.name for a in arguments])


@every_case
def test_an_operator_names_each_argument_as_the_binding_does(case):
    """So the arguments that no call here sets are in their places too."""
    operator, given = operator_arguments(case, CALLS[case](3))
    parameters = inspect.signature(getattr(plait, operator._opname)).parameters
    given = dict(zip((a.name for a in operator._schema.arguments), given, strict=True))
    names = [name for name in given if not name.endswith("_number")]
    assert set(names) == set(parameters)
    scales = ("q_scale", "k_scale", "v_scale", "out_scale")
    good = [1.0 if name in scales else given[name] for name in names]
    for wrong, count in ((good[:-1], "few"), ([*good, None], "many")):
        with pytest.raises(TypeError, match=f"too {count} arguments"):
            getattr(library, operator._opname)(*wrong)
    for i, name in enumerate(names):
        with pytest.raises(TypeError, match=f"^{name} is "):
            getattr(library, operator._opname)(*good[:i], object(), *good[i + 1 :])


def step_on_views(call):
    """As an engine's layer does: slices of one projection, and two pools in one buffer. The step,
    having a log, refuses an A or a dt that has lost its stride 0."""
    x, z, B, C, dt = (call["hidden"] @ call["in_proj"]).split([64, 64, 64, 64, 4], 1)
    state, conv_state = call["page"][:, :2048].unflatten(1, SHAPE[:3]), call["page"][:, 2048:]
    slots = {"state_batch_indices": call["slots"]}
    plait.causal_conv1d_update(x, conv_state.unflatten(1, (64, 3)), call["weight"], out=x, **slots)
    y = plait.selective_state_update(
        state, x.unflatten(1, (4, 16)), ssu.tied(dt, 16), ssu.tied(call["A"], 16, 32),
        B.unflatten(1, (2, 32)), C.unflatten(1, (2, 32)), dt_softplus=True, log=call["log"],
        **slots,
    ).flatten(1)  # fmt: skip
    return plait.gated_rms_norm(y, z=z, out=y) @ call["out_proj"]


def views_call():
    return {
        "hidden": torch.randn(3, 8),
        "in_proj": torch.randn(8, 260),
        "out_proj": torch.randn(64, 8),
        "page": torch.randn(5, 2048 + 192),
        "weight": torch.randn(64, 4),
        "A": -torch.rand(4),
        "log": new_log(5, SHAPE, torch.float32),
        "slots": ints([4, -1, 1]),
    }


def prefill_in_place(call):
    states = {"initial_states": call["pool"], "final_states": call["pool"]}
    x = (call["x"].flatten(1) @ call["mix"]).view(call["x"].shape)
    shared = {name: call[name] for name in ("dt", "A", "B", "C", "query_start_loc")}
    plait.ssd_prefill(
        x, **shared, **states, dt_softplus=True, state_batch_indices=call["slots"], out=x
    )
    return x.flatten(1) @ call["mix"]


def in_place_call():
    call = ssd.make_call((5, 70), *SHAPE, slots=3)
    return call | {
        "pool": call["initial_states"],
        "slots": ints([2, 0]),
        "mix": torch.randn(64, 64).to(BF16),
    }


@pytest.mark.parametrize(
    ("function", "make"), [(step_on_views, views_call), (prefill_in_place, in_place_call)]
)
@torch._inductor.config.patch(shape_padding=False)  # Or it may copy an odd-sized product's inputs.
def test_inductor_passes_views_and_pools_as_they_lie(device, function, make):
    call = make()
    assert_as_eager(function, compiled(function), call, device)
    _, (code,) = run_and_get_code(
        assert_as_eager, function, compiled(function, "inductor"), call, device
    )
    # Copying a pool there and back would give the same bits, and cost more than the step.
    assert "torch.ops.plait" in code and "_fused" not in code


def test_a_compiled_call_refuses_as_an_eager_one_does(device):
    call = copied(ssu.make_call() | {"D": torch.ones(5, 64)}, device)
    with pytest.raises(ValueError, match=r"^D has shape \[5, 64\]"):
        compiled(function_of("selective_state_update"))(call)


def test_tracing_needs_no_import_and_eager_calls_make_none():
    run_python("""
        import sys, torch, plait
        x = torch.randn(3, 16)
        eager = plait.gated_rms_norm(x)
        assert "plait.torch_ops" not in sys.modules
        assert torch.compile(plait.gated_rms_norm, backend="eager", fullgraph=True)(x).equal(eager)
    """)


def test_an_exported_program_holds_the_operator():
    class Norm(torch.nn.Module):
        def forward(self, x, z):
            return plait.gated_rms_norm(x, z=z)

    program = torch.export.export(Norm(), tuple(torch.randn(2, 3, 16).unbind()))
    assert torch.ops.plait.gated_rms_norm.default in [node.target for node in program.graph.nodes]
    x, z = torch.randn(2, 3, 16)
    assert program.module()(x, z).equal(Norm()(x, z))


@every_case
@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}], ids=["dispatched", "pre"])
def test_make_fx_records_the_call(case, options):
    first, later = CALLS[case](3), CALLS[case](3)
    graph = make_fx(lambda given: function_of(case)(first | given), **options)(tensors(first))
    expected = copied(later)
    function_of(case)(expected)
    graph(tensors(later))
    assert_same_bytes(expected, later)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@every_case
def test_jit_trace_is_refused(case):
    call = CALLS[case](3)
    before = copied(call)
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record a call of plait"):
        torch.jit.trace(lambda x: (function_of(case)(call), x)[1], torch.ones(1))
    assert_same_bytes(before, call)


def test_a_mode_that_records_nothing_leaves_the_call_eager():
    x, weight = torch.randn(3, 16), torch.nn.Parameter(torch.randn(16))
    expected = plait.gated_rms_norm(x, weight)
    for mode in (torch.device("cpu"), FlopCounterMode(display=False)):
        with mode:
            assert plait.gated_rms_norm(x, weight).equal(expected)
            assert plait.gated_rms_norm(x, weight.data).equal(expected)


@pytest.mark.gpu
@every_case
def test_a_compiled_call_in_a_cuda_graph(case):
    function, first, later = function_of(case), CALLS[case](3), CALLS[case](3)
    run = compiled(function)
    run(copied(first, "cuda"))  # Tracing cannot be captured.
    expected = copied(later, "cuda")
    function(expected)
    assert_same_bytes(expected, replayed(run, first, later))


@pytest.mark.gpu
def test_inductors_own_cuda_graphs():
    live = copied(views_call(), "cuda")
    expected = copied(live, "cuda")
    for pool in ("page", "log"):
        torch._dynamo.mark_static_address(live[pool])
    step = compiled(step_on_views, "inductor", mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for slots in ([4, -1, 1], [0, 1, 2], [2, 4, 3], [1, 0, -1]):  # Warm-up, capture and replays.
        for call in (live, expected):
            call["slots"].copy_(ints(slots))
        assert step(live).equal(step_on_views(expected))
    assert_same_bytes(expected, live)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def with_gradient(call, name):
    """Separate tensors, of which that one was computed from a weight."""
    weight = torch.ones((), requires_grad=True, device=call[name].device)
    call = call | {n: t.detach() for n, t in tensors(call).items()}
    once = tuple(slice(None) if stride else slice(1) for stride in call[name].stride())
    return call | {name: (call[name][once] * weight).expand(call[name].shape)}, weight


@pytest.mark.parametrize("case", [case for case in CALLS if not case.endswith("_states")])
def test_a_gradient_of_any_result_by_any_input_raises(device, case):
    call, function = CALLS[case](3), function_of(case)
    expected = copied(call, device)
    function(expected)
    results = [name for name in changed(call, expected) if call[name].is_floating_point()]
    inputs = [name for name, t in tensors(call).items() if t.is_floating_point()]
    for name in [name for name in inputs if name not in results or name.endswith("state")]:
        live, weight = with_gradient(copied(call, device), name)
        function(live)
        assert not changed({result: expected[result] for result in results}, live)
        for result in results:
            # With the second term, a gradient that left plait out would be wrong and not absent.
            with pytest.raises(RuntimeError, match=NO_GRADIENTS):
                (live[result].sum() + weight).backward()


def test_a_leaf_that_requires_grad_is_not_written(device):
    call = copied(ssu.make_call(), device)
    before = copied(call)
    with pytest.raises(RuntimeError, match=NO_GRADIENTS):
        ssu.op(**call | {"state": call["state"].detach().requires_grad_()})
    assert_same_bytes(before, call)


def test_compiled_code_refuses_gradients_and_takes_weights_without(device):
    call = copied(test_gated_rms_norm.make_call(), device)
    call["weight"] = torch.nn.Parameter(call["weight"])
    function = function_of("gated_rms_norm")
    with pytest.raises(RuntimeError, match=NO_GRADIENTS):
        compiled(function)(call)
    operator, arguments = operator_arguments(
        "gated_rms_norm", call | {"weight": call["weight"].data}
    )
    with pytest.raises(RuntimeError, match=NO_GRADIENTS):
        operator(arguments[0], call["weight"], *arguments[2:])
    for no_gradients in (torch.no_grad, torch.inference_mode):
        with no_gradients():
            assert compiled(function)(call | {"out": None}).equal(function(call))
