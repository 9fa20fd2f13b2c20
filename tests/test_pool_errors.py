"""Layers and pools refuse a bad argument by name, and touch nothing."""

import copy
import gc
import pickle

import pytest
import torch

import plait
from harness import BF16, F16, F32, INT8, assert_refused, ints
from pools import FAMILIES, LISTS, Model, Spec, memory_of

SLOTS = 4


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def moved(changes, device):
    return {n: v.to(device) if isinstance(v, torch.Tensor) else v for n, v in changes.items()}


def filled_pool(layers, **options):
    """So that any write would show."""
    pool = plait.Pool(layers, SLOTS, **{"max_tokens": 4} | options)
    for tensor in memory_of(pool).values():
        tensor.fill_(1)
    return pool


def assert_method_refuses(method, pools, call, error, message):
    memory = {f"{i} {n}": t for i, pool in enumerate(pools) for n, t in memory_of(pool).items()}
    assert_refused(lambda **_: method(**call), call | memory, error, message)


@pytest.mark.parametrize(
    ("family", "changes", "error", "message"),
    [
        ("mamba2", {"conv_weight": zeros(250, 4)}, ValueError, r"conv_weight has 250 channels"),
        ("mamba2", {"conv_weight": zeros(256, 2, 4)}, ValueError, r"conv_weight has shape"),
        ("mamba2", {"conv_weight": zeros(256, 40)}, ValueError, r"conv_weight has width 40"),
        ("mamba2", {"conv_weight": zeros(256, 4, dtype=INT8)}, TypeError, r"conv_weight has dtype"),
        ("mamba2", {"conv_weight": None}, TypeError, r"conv_weight is None; expected a tensor"),
        ("mamba2", {"conv_bias": zeros(255)}, ValueError, r"conv_bias has shape \[255\]"),
        ("mamba2", {"conv_activation": "relu"}, ValueError, r"conv_activation is 'relu'"),
        ("mamba2", {"A": zeros(4, 32)}, ValueError, r"A has shape \[4, 32\]; expected \[heads\]"),
        ("mamba2", {"A": zeros(4, dtype=F16)}, TypeError, r"A has dtype float16"),
        ("mamba2", {"D": zeros(4, 31)}, ValueError, r"D has shape \[4, 31\]"),
        ("mamba2", {"dt_bias": zeros(5)}, ValueError, r"dt_bias has shape \[5\]"),
        ("mamba2", {"dt_limit": (2.0, 1.0)}, ValueError, r"dt_limit "),
        ("mamba2", {"head_dim": 0}, ValueError, r"head_dim is 0; expected 1 to"),
        ("mamba2", {"head_dim": 32.0}, TypeError, r"head_dim is float; expected an int"),
        ("mamba2", {"dstate": 257}, ValueError, r"dstate is 257; expected 1 to 256"),
        ("mamba2", {"dtype": "int8"}, ValueError, r"dtype is 'int8'; expected 'float32', "),
        ("mamba2", {"norm_weight": zeros(32)}, ValueError, r"norm_weight has shape \[32\]"),
        ("mamba2", {"norm_group_size": 48}, ValueError, r"norm_group_size is 48"),
        ("mamba2", {"norm_eps": 0.0}, ValueError, r"norm_eps is 0"),
        ("mamba2", {"gate_activation": "tanh"}, ValueError, r"gate_activation is 'tanh'"),
        ("delta_rule", {"norm_weight": zeros(128)}, ValueError, r"norm_weight has shape \[128\]"),
        ("delta_rule", {"key_dim": 48}, ValueError, r"conv_weight has 256 channels"),
        ("delta_rule", {"value_dim": 4096}, ValueError, r"value_dim is 4096"),
        ("delta_rule", {"A_log": zeros(0)}, ValueError, r"A_log has heads 0"),
        ("delta_rule", {"dt_bias": zeros(4, 32)}, ValueError, r"dt_bias has shape \[4, 32\]"),
        ("delta_rule", {"scale": float("nan")}, ValueError, r"scale is nan"),
        ("kda", {"dt_bias": zeros(127)}, ValueError, r"dt_bias has shape \[127\]"),
        ("kda", {"lower_bound": 1.0}, ValueError, r"lower_bound is 1"),
    ],
)
def test_a_layers_arguments(device, family, changes, error, message):
    with pytest.raises(error, match=f"^{message}"):
        Model(Spec(family), device).new_layer(**moved(changes, device))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"slots": None}, ValueError, "slots is absent, and so is states"),
        ({"slots": -1}, ValueError, "slots is -1; expected 0 to"),
        ({"slots": 1 << 40}, ValueError, "slots is 1099511627776; expected 0 to"),
        ({"slots": 2.0}, TypeError, "slots is float; expected an int"),
        ({"slots": True}, TypeError, "slots is bool; expected an int"),
        ({"states": None}, TypeError, "states is None; expected a list of tensors"),
        ({"layers": []}, ValueError, "layers has length 0"),
        ({"layers": [1]}, TypeError, r"layers\[0\] is int; expected a plait.Layer"),
        ({"state_format": "fp8"}, ValueError, "state_format is 'fp8'; expected 'float32', "),
        ({"max_tokens": 17}, ValueError, "max_tokens is 17; expected 1 to 16"),
        ({"max_tokens": 4, "log_length": 3}, ValueError, "log_length is 3; expected 4 to 16"),
        ({"state_format": "byte_planes", "log_length": 0}, ValueError, "with byte planes, log_l"),
        ({"conv_history": 5}, ValueError, "with a log, conv_history is 5; expected 3 to 3"),
        ({"rand_seed": torch.tensor([1])}, TypeError, "rand_seed was given for float32"),
        ({"state_format": "int8", "rand_seed": ints([1])}, TypeError, "rand_seed has dtype int32"),
    ],
)
def test_a_pools_options(device, options, error, message):
    layers = [Model(Spec("mamba2"), device).layer]
    with pytest.raises(error, match=f"^{message}"):
        plait.Pool(**{"layers": layers, "slots": SLOTS} | moved(options, device))


def test_a_pools_layers_are_alike_and_distinct(device):
    first = Model(Spec("delta_rule"), device).layer
    for spec, error, message in [
        (Spec("kda"), ValueError, r"is KDA with .*; expected Gated DeltaNet with 4 heads"),
        (Spec("delta_rule", heads=6), ValueError, r"is Gated DeltaNet with 6 heads"),
        (Spec("delta_rule", width=3), ValueError, r"is .* convolution of width 3"),
        (Spec("delta_rule", dtype=F16), TypeError, r"has dtype float16; expected bfloat16"),
    ]:
        with pytest.raises(error, match=rf"^layers\[1\] {message}"):
            plait.Pool([first, Model(spec, device).layer], SLOTS)
    with pytest.raises(ValueError, match=r"^layers\[1\] is layers\[0\] again"):
        plait.Pool([first, first], SLOTS)


def spaced(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def widened(tensor):
    return torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]]


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("states", lambda t: t[:1], ValueError, "states has 1 tensors; expected 2, one for each"),
        ("states", lambda t: [t[0], t[0]], ValueError, r"states\[1\] overlaps states\[0\]"),
        ("states", lambda t: [t[0], t[1][:3]], ValueError, r"states has shape \[3, "),
        (
            "states",
            lambda t: [t[0], t[1].char()],
            TypeError,
            "states has dtype int8; expected int16",
        ),
        ("states", lambda t: [t[0], widened(t[1])], ValueError, r"states\[1\] has other strides"),
        ("states", lambda t: [x.mT for x in t], ValueError, "states has strides"),
        ("states", lambda t: [x.long() for x in t], TypeError, "states has dtype int64"),
        ("states", torch.stack, TypeError, "states is Tensor; expected a list of tensors"),
        ("conv_states", lambda t: [], ValueError, "conv_states has 0 tensors"),
        ("conv_states", lambda t: [x[..., :2] for x in t], ValueError, "conv_states has shape"),
        ("conv_states", lambda t: [x.int() for x in t], TypeError, "conv_states has dtype int32"),
        ("logs", lambda t: [x[:, :-128] for x in t], ValueError, "logs has shape"),
        ("logs", lambda t: list(map(spaced, t)), ValueError, "logs has strides"),
        (
            "logs",
            lambda t: [x[:1].expand_as(x) for x in t],
            ValueError,
            "logs has shape .* it is wr",
        ),
        (
            "logs",
            lambda t: [torch.cat([x[:, :8], x, x[:, :8]], 1)[:, 8:-8] for x in t],
            ValueError,
            "logs has slots aligned to 8 bytes; expected 16",
        ),
        ("state_scales", lambda t: [], ValueError, "state_scales has 0 tensors"),
        ("state_scales", lambda t: [x.half() for x in t], TypeError, "state_scales has dtype"),
    ],
)
def test_an_engines_memory(device, name, change, error, message):
    layers = [Model(Spec("delta_rule"), device).layer for _ in range(2)]
    own = plait.Pool(layers, SLOTS, state_format="int16")
    memory = {each: getattr(own, each) for each in LISTS}
    plait.Pool(layers, **memory)
    with pytest.raises(error, match=f"^{message}"):
        plait.Pool(layers, **memory | {name: change(memory[name])})


def test_a_pool_takes_slots_or_memory_and_only_the_lists_of_its_format(device):
    layers = [Model(Spec("mamba2"), device).layer]
    own = plait.Pool(layers, SLOTS)
    memory = {name: getattr(own, name) for name in LISTS}
    with pytest.raises(ValueError, match=r"^slots was given with states; pass one or the other"):
        plait.Pool(layers, SLOTS, **memory)
    with pytest.raises(ValueError, match=r"^logs has 1 tensors; expected 0 in this format"):
        plait.Pool(layers, log_length=0, **memory)


#: For a Gated DeltaNet layer and three rows, in a step and in a prefill.
BAD_INPUTS = [
    ({"projection": zeros(3, 383)}, ValueError, "projection has width 383; expected 384 for q, k"),
    ({"projection": zeros(3, 384, dtype=F32)}, TypeError, "projection has dtype float32"),
    ({"projection": zeros(384)}, ValueError, r"projection has shape \[384\]"),
    ({"projection": zeros(384, 3).T}, ValueError, "projection has strides"),
    ({"projection": zeros(3, 256)}, ValueError, "z is absent, and the projection has no room"),
    ({"z": zeros(3, 128)}, ValueError, "z was given with a projection that holds z"),
    ({"ba": None}, ValueError, "ba is absent, b is absent and a is absent; a Gated DeltaNet"),
    ({"b": zeros(3, 4)}, ValueError, "ba is given, b is given and a is absent"),
    ({"ba": zeros(2, 8)}, ValueError, r"ba has shape \[2, 8\]"),
    ({"ba": zeros(3, 8, dtype=F32)}, TypeError, "ba has dtype float32; expected bfloat16"),
    ({"out": zeros(3, 127)}, ValueError, r"out has shape \[3, 127\]"),
    ({"out": zeros(3, 128, dtype=F16)}, TypeError, "out has dtype float16"),
    ({"state_batch_indices": ints([0, 1])}, ValueError, r"state_batch_indices has shape \[2\]"),
    ({"state_batch_indices": zeros(3)}, TypeError, "state_batch_indices has dtype bfloat16"),
    ({"state_batch_indices": [0, 1, 2]}, TypeError, "state_batch_indices is list"),
    ({"algorithm": "fastest"}, ValueError, "algorithm is 'fastest'"),
    ({"enable_pdl": 1}, TypeError, "enable_pdl is int; expected True or False"),
    ({"pool": 1}, TypeError, "pool is int; expected a plait.Pool"),
]
BAD_STEPS = [
    ({"pool": None}, TypeError, "pool is None; expected a plait.Pool"),
    (
        {"projection": zeros(3, 5, 384), "ba": zeros(3, 5, 8), "out": None},
        ValueError,
        "projection has 5 tokens per sequence; expected at most 4, the pool's max_tokens",
    ),
    (
        {"projection": zeros(5, 384), "ba": zeros(5, 8), "out": None, "state_batch_indices": None},
        ValueError,
        "pool has 4 slots; without indices, expected one for each of the 5 sequences",
    ),
    ({"cu_seqlens": ints([0, 3])}, ValueError, r"state_batch_indices has shape \[3\]"),
    ({"retrieve_parent_token": ints([0, 0, 0])}, ValueError, "retrieve_parent_token has shape"),
    ({"early_state_load": True}, ValueError, "early_state_load was given without enable_pdl"),
]
BAD_PREFILLS = [
    ({"pool": None}, ValueError, "state_batch_indices was given without pool"),
    ({"query_start_loc": ints([])}, ValueError, "query_start_loc has length 0"),
    ({"has_initial_state": ints([1])}, ValueError, r"has_initial_state has shape \[1\]"),
    ({"checkpoint_offsets": ints([1, 1, 1])}, ValueError, "checkpoint_offsets was given without"),
    ({"checkpoint_indices": ints([3, 3, 3])}, ValueError, "checkpoint_indices was given without"),
    ({"workspace": zeros(16, dtype=torch.uint8)}, ValueError, "workspace has 16 bytes; expected"),
]


def call_of(method, device, **options):
    model = Model(Spec("delta_rule"), device)
    pool = filled_pool([model.layer], **options)
    call = {"pool": pool, "state_batch_indices": ints([0, 1, 2]), "out": zeros(3, 128) + 1}
    if method == "prefill":
        call["query_start_loc"] = ints([0, 1, 2, 3])
    return getattr(model.layer, method), pool, moved(call, device) | model.inputs(model.tokens(3))


@pytest.mark.parametrize("options", [{"state_format": "int16"}, {"log_length": 0}], ids=str)
@pytest.mark.parametrize(("method", "own"), [("step", BAD_STEPS), ("prefill", BAD_PREFILLS)])
def test_a_layers_calls(device, method, own, options):
    run, pool, call = call_of(method, device, **options)
    plait.explain(run, **call)
    for changes, error, message in BAD_INPUTS + own:
        assert_method_refuses(run, [pool], call | moved(changes, device), error, f"^{message}")

    stranger = filled_pool([Model(Spec("delta_rule"), device).layer], **options)
    inside = pool.conv_states[0].mT[:3, 0, :128]
    for changes, message in [
        ({"pool": stranger}, "pool does not hold this layer"),
        ({"out": call["projection"][:, :128]}, "out overlaps projection"),
        ({"out": inside}, "out overlaps conv_states"),
        ({"ba": inside[:, :8]}, "ba overlaps conv_states"),
    ]:
        assert_method_refuses(run, [pool, stranger], call | changes, ValueError, f"^{message}")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_takes_its_own_gates(device, family):
    model = Model(Spec(family), device)
    pool = filled_pool([model.layer])
    gates = {"ba": zeros(3, 8)} if family != "delta_rule" else {"a": zeros(3, 4)}
    call = {"pool": pool} | model.inputs(model.tokens(3)) | moved(gates, device)
    assert_method_refuses(model.layer.step, [pool], call, ValueError, "^ba is given, .* expects")


def test_a_pool_without_a_log_cannot_reject_drafts(device):
    run, pool, call = call_of("step", device, log_length=0)
    tree = moved({"retrieve_parent_token": ints([[-1]] * 3)}, device)
    assert_method_refuses(run, [pool], call | tree, ValueError, "log_length is 0")
    call = dict.fromkeys(
        ("state_batch_indices", "num_accepted_tokens"), call["state_batch_indices"]
    )
    assert_method_refuses(pool.accept, [pool], call, ValueError, "^pool has log_length 0")


def test_a_pools_verbs(device):
    layers = [Model(Spec("mamba2"), device).layer for _ in range(2)]
    pool, other, fewer = filled_pool(layers), filled_pool(layers), filled_pool(layers[:1])
    unlike = filled_pool([Model(Spec("kda"), device).layer for _ in range(2)])
    alias = plait.Pool(layers, max_tokens=4, **{name: getattr(pool, name) for name in LISTS})
    two, counts, to = ints([0, 1]), "num_accepted_tokens", "dst_state_batch_indices"
    for verb, changes, error, message in [
        ("clear", {"state_batch_indices": two[None]}, ValueError, "state_batch_indices has shape"),
        ("clear", {"state_batch_indices": zeros(2)}, TypeError, "state_batch_indices has dtype"),
        ("clear", {"state_batch_indices": 0}, TypeError, "state_batch_indices is int"),
        ("clear", {"algorithm": "fastest"}, ValueError, "algorithm is 'fastest'"),
        ("accept", {counts: ints([1])}, ValueError, rf"{counts} has shape \[1\]"),
        ("accept", {counts: 1}, TypeError, f"{counts} is int; expected a tensor"),
        ("accept", {counts: two, "accepted_token_indices": two}, ValueError, "accepted_token_ind"),
        ("copy", {to: ints([2])}, ValueError, rf"{to} has shape \[1\]"),
        ("settle", {to: two}, ValueError, f"{to} was given without into"),
        ("settle", {"into": pool}, ValueError, "into is the pool itself"),
        ("settle", {"into": fewer}, ValueError, "into has 1 layers; expected 2"),
        ("settle", {"into": unlike}, ValueError, "into's layer is KDA"),
        ("settle", {"into": alias}, ValueError, r"states\[0\] overlaps states\[0\]"),
        ("settle", {"into": layers[0]}, TypeError, "into is Mamba2Layer; expected a plait.Pool"),
        ("settle", {"into": other, "state_batch_indices": ints([0] * 5)}, ValueError, "into has 4"),
    ]:
        call = moved({"state_batch_indices": two} | changes, device)
        pools = [pool, other, fewer, unlike]
        assert_method_refuses(getattr(pool, verb), pools, call, error, f"^{message}")


@pytest.mark.gpu
def test_tensors_are_on_the_layers_device():
    run, pool, call = call_of("step", "cuda")
    for name in ("projection", "state_batch_indices", "out"):
        changed = call | {name: call[name].cpu()}
        assert_method_refuses(run, [pool], changed, ValueError, f"^{name} is on cpu; expected cuda")
    with pytest.raises(ValueError, match=r"^state_batch_indices is on cpu"):
        pool.clear(ints([0]))


def test_handles_cannot_be_copied():
    layer = Model(Spec("mamba2")).layer
    for handle in (layer, plait.Pool([layer], 1)):
        for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
            with pytest.raises(TypeError, match="holds addresses, so it cannot be copied or saved"):
                duplicate(handle)


def test_an_operator_that_outlives_its_pool_raises():
    import plait.torch_ops

    pool = plait.Pool([Model(Spec("mamba2")).layer], 1)
    number, order = pool._handle, pool._order
    torch.ops.plait.pool_clear(number, ints([0]), "auto", False, order)
    del pool
    gc.collect()
    with pytest.raises(ValueError, match=r"^pool has been freed"):
        torch.ops.plait.pool_clear(number, ints([0]), "auto", False, order)
