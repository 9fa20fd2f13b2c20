"""Layers of every shape, option and form of input, and what must not disturb a sequence.

On a GPU each Spec, with its pool's options, is a few more kernels to compile. So each has many odd
things at once, and the other tests reuse those of test_pool_histories.py.
"""

import numpy
import pytest
import torch
from torch.nn.functional import normalize

import plait
from harness import BF16, F16, F32, ints
from plait.bench.reference import relative_error
from pools import (
    FAMILIES,
    FORMAT_ERRORS,
    INPUT_ERRORS,
    Engine,
    Model,
    Spec,
    decoded,
    memory_of,
)

PLANES = {"state_format": "byte_planes", "max_tokens": 4}


def options(**values):
    return tuple(values.items())


FORMS = [
    (
        Spec("mamba2", 6, 20, 22, 3, F32, width=2, z="apart", shifted=True,
             options=options(norm_group_size=60, dt_limit=(0.05, 0.4), conv_activation=None)),
        {"state_format": "float32", "log_length": 5},
    ),
    (
        Spec("mamba2", 3, 72, 128, 1, F16, options=options(norm_before_gate=True, norm_eps=1e-3)),
        {"state_format": "byte_planes"},
    ),
    (Spec("mamba2", z="unused", normed=False), {"state_format": "float16"}),
    (
        Spec("delta_rule", 6, 24, 40, 2, F16, interleaved=True,
             options=options(beta_scale=2.0, scale=0.5, gate_activation="sigmoid")),
        {"state_format": "int16", "log_length": 4},
    ),
    (
        Spec("delta_rule", 2, 18, 10, 1, width=5, z="apart", interleaved=True, shifted=True,
             options=options(norm_before_gate=False)),
        {"state_format": "byte_planes"},
    ),
    (
        Spec("kda", 3, 40, 24, 3, F16, z="absent", options=options(lower_bound=-2.0)),
        {"state_format": "float16", "log_length": 9},
    ),
]  # fmt: skip


def converse(engine, drafts=True):
    """Long enough that each slot's log is folded."""
    engine.prefill([2, -1, 0], [7, 2, 1], [0, 0, 0], [(3, 1), (1, 3), (0, -1)])
    for _ in range(5):
        engine.step([0, 9, 2, 1], [4, 4, 3, 2])
    if drafts:
        engine.accept([2, 0], [1, 3])
    engine.prefill([0], [3])
    engine.step([1, 0, 2], [4, 4, 4])
    engine.export([0, 1, 2, 3])


@pytest.mark.parametrize(("spec", "pool"), FORMS, ids=[str(spec) for spec, _ in FORMS])
def test_odd_layers(device, spec, pool):
    converse(Engine(spec, device, max_tokens=4, **pool))


@pytest.mark.parametrize("spec", [spec for spec, _ in FORMS], ids=str)
def test_odd_layers_without_a_log(spec):
    """On the CPU alone: the GPU's kernels are those of the fused steps, with their own tests."""
    converse(Engine(spec, max_tokens=4, log_length=0), drafts=False)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("z", ["projection", "apart", "unused", "absent"])
@pytest.mark.parametrize("normed", [True, False], ids=["normed", "raw"])
def test_every_place_of_z_with_and_without_a_norm(family, z, normed):
    for log_length in (0, 16):
        for interleaved in {False, family == "delta_rule"}:
            spec = Spec(family, dtype=F32, z=z, normed=normed, interleaved=interleaved)
            engine = Engine(spec, max_tokens=2, log_length=log_length)
            engine.prefill([1, -1], [3, 1])
            if interleaved and z == "unused" and log_length == 0:
                with pytest.raises(ValueError, match=r"^projection holds an interleaved z"):
                    engine.step([1], [1])
            else:
                engine.step([1, -1, 0], [2, 2, 2])


def test_sixteen_drafts_in_a_tree(device):
    engine = Engine(Spec("delta_rule"), device, state_format="byte_planes", max_tokens=16)
    parents = [[(t - 1) // 2 for t in range(16)], list(range(-1, 15))]
    for _ in range(3):
        engine.step([1, 0], [16, 16], parents)
        engine.accept([1, 0], [4, 16], [[0, 2, 5, 12] + [-1] * 12, list(range(16))])
    engine.settle([0, 1])


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_without_indices_or_a_pool(device, family):
    model = Model(Spec(family, dtype=F32), device)
    pool, tokens = plait.Pool([model.layer], 3, max_tokens=4), model.tokens(2, 7)
    expected = torch.stack([model.run(model.empty(), row)[1] for row in tokens])
    offsets = ints([0, 6, 12]).to(device)
    prompts = model.inputs(tokens[:, :6].flatten(0, 1))
    for out, wanted in [
        (model.layer.prefill(None, **model.inputs(tokens[0])), expected[0]),
        (model.layer.prefill(pool, **prompts, query_start_loc=offsets), expected[:, :6]),
        (model.layer.step(pool, **model.inputs(tokens[:, 6])), expected[:, 6]),
    ]:
        assert relative_error(out.cpu().view_as(wanted), wanted) < FORMAT_ERRORS["float32"]


def test_calls_of_nothing(device):
    engine = Engine(Spec("delta_rule"), device, **PLANES)
    engine.step([0, 1], [4, 4])
    (model,), pool, none = engine.models, engine.pool, ints([]).to(device)
    before = {name: tensor.clone() for name, tensor in memory_of(pool).items()}
    inputs = model.inputs(model.tokens(0)) | {"state_batch_indices": none}
    assert model.layer.step(pool, **inputs).shape == (0, 128)
    assert model.layer.prefill(pool, **inputs, query_start_loc=ints([0]).to(device)).numel() == 0
    pool.accept(none, none), pool.copy(none, none), pool.clear(none), pool.settle(none)
    assert all(tensor.equal(before[name]) for name, tensor in memory_of(pool).items())


def test_numpy_arrays_serve_as_weights_and_inputs():
    model = Model(Spec("mamba2", dtype=F32))
    layer = model.new_layer(**{name: weight.numpy() for name, weight in model.weights.items()})
    pool, tokens = plait.Pool([layer], numpy.int64(2), state_format="int16"), model.tokens(6)
    projection, slot = model.inputs(tokens)["projection"].numpy(), numpy.array([1])
    parts = layer.prefill(pool, projection[:5], slot), layer.step(pool, projection[5:], slot)
    assert isinstance(pool.states[0], numpy.ndarray)
    out = torch.from_numpy(numpy.concatenate(parts))
    assert relative_error(out, model.run(model.empty(), tokens)[1]) < FORMAT_ERRORS["int16"]


def test_a_layer_sees_writes_into_its_weights_and_outlives_their_owner(device):
    model = Model(Spec("mamba2", dtype=F32), device)
    weights = {
        n: torch.nn.Parameter(torch.zeros_like(w, device=device)) for n, w in model.weights.items()
    }
    layer, tokens = model.new_layer(**weights), model.tokens(5)
    with torch.no_grad():
        for name, weight in weights.items():
            weight.copy_(model.weights[name])
            weight.data = torch.full_like(weight, torch.nan)
        out = layer.prefill(None, **model.inputs(tokens))
    assert relative_error(out.cpu(), model.run(model.empty(), tokens)[1]) < FORMAT_ERRORS["float32"]


def served(model, tokens, slots, **pool_options):
    """A prompt of 5 tokens, then steps of 4 and of 1, from `tokens` of [sequences, 46, width]."""
    pool = plait.Pool([model.layer], len(slots), **pool_options)
    slots, prompts = ints(slots).to(model.device), model.inputs(tokens[:, :5].flatten(0, 1))
    offsets = 5 * torch.arange(len(slots) + 1, device=model.device)
    out = model.layer.prefill(pool, state_batch_indices=slots, query_start_loc=offsets, **prompts)
    outputs = [out.unflatten(0, (-1, 5))]
    for part in tokens[:, 5:].split(4, 1):
        outputs.append(model.layer.step(pool, state_batch_indices=slots, **model.inputs(part)))
    pool.settle(slots)
    return torch.cat(outputs, 1).cpu(), pool


def assert_same_sequence(one, index, slot, other, other_index, other_slot):
    assert one[0][index].equal(other[0][other_index])
    for name in ("states", "conv_states", "state_scales"):
        for mine, theirs in zip(getattr(one[1], name), getattr(other[1], name), strict=True):
            assert mine[slot].equal(theirs[other_slot]), name


@pytest.mark.parametrize("state_format", ["float16", "byte_planes"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_nan_stays_in_its_own_sequence(device, family, state_format):
    model, pool = Model(Spec(family), device), PLANES | {"state_format": state_format}
    tokens = model.tokens(4, 46)
    clean = served(model, tokens, [2, 0, 3, 1], **pool)
    tokens[1, 2], tokens[3, 11] = torch.nan, torch.nan
    spoilt = served(model, tokens, [2, 0, 3, 1], **pool)
    assert_same_sequence(clean, 0, 2, spoilt, 0, 2)
    assert_same_sequence(clean, 2, 3, spoilt, 2, 3)
    # Nor is it lost, where a state is rounded to integers.
    assert spoilt[0][[1, 3], -1].isnan().all()

    spoilt[1].clear(ints([0, 1]).to(device))
    out = model.layer.step(spoilt[1], **model.inputs(tokens[[0, 2], :4]))
    expected = torch.stack([model.run(model.empty(), row)[1] for row in tokens[[0, 2], :4]])
    assert relative_error(out.cpu(), expected) < INPUT_ERRORS[BF16]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sequence_has_the_same_bits_in_any_batch(device, family):
    model = Model(Spec(family), device)
    tokens = model.tokens(70, 46)
    plait.set_batch_invariant(True)
    try:
        together = served(model, tokens, list(range(70))[::-1], **PLANES)
        for index in (0, 41):
            alone = served(model, tokens[index, None], [0], **PLANES)
            assert_same_sequence(together, index, 69 - index, alone, 0, 0)
    finally:
        plait.set_batch_invariant(False)


@pytest.mark.parametrize("family", FAMILIES)
def test_in_that_mode_a_real_layers_step_has_one_kernel_for_every_batch(family):
    model = Model(Spec(family, 32, 128, 128, 8))
    pool = plait.Pool([model.layer], 1, state_format="int16")
    inputs = model.inputs(model.tokens(1))

    def kernel(batch):
        call = {name: value.expand(batch, -1) for name, value in inputs.items()}
        call["state_batch_indices"] = ints([0] * batch)
        return plait.explain(model.layer.step, pool, **call, target="sm_90").kernel

    plait.set_batch_invariant(True)
    try:
        assert len({kernel(batch) for batch in (1, 3, 16, 100, 1000)}) == 1
    finally:
        plait.set_batch_invariant(False)


@pytest.mark.parametrize("outlier", ["row", "column"])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_outlier_channel_leaves_the_others_their_digits_in_byte_planes(device, family, outlier):
    """One value channel of each head is 1,024 times the rest, or one key channel. Then the query's
    is as much smaller, so that the other columns still make the output."""
    model = Model(Spec(family), device)
    s, scales = model.spec, torch.ones(model.spec.channels)
    if model.mamba:
        values, keys, queries = scales.split([s.rows, 64, 64])
    else:
        queries, keys, values = scales.split([64, 64, s.rows])
    if outlier == "row":
        values[5 :: s.head_dim] = 1024
    else:
        keys[5 :: s.dstate], queries[5 :: s.dstate] = 1024, 1 / 1024
    model.weights["conv_weight"] *= scales[:, None]
    model.weights["conv_bias"] *= scales
    model.layer = model.new_layer()

    tokens = model.tokens(1, 46)
    out, pool = served(model, tokens, [0], **PLANES)
    histories, expected = model.run(model.empty(), tokens[0])
    others = torch.arange(32) != 5
    # The norm's factor is left out. It follows the outlier, whose own error is large near zero.
    out, expected = (
        normalize(y.double().view(46, s.heads, 32)[..., others], dim=2) for y in (out, expected)
    )
    bound = FORMAT_ERRORS["byte_planes"] + INPUT_ERRORS[BF16]
    assert relative_error(out, expected) < bound
    state, expected = (
        x[:, others][..., others] for x in (decoded(pool, 0, 0), histories[-1].state)
    )
    assert relative_error(state, expected) < bound


@pytest.mark.parametrize("state_format", ["bfloat16", "float16", "int16", "int8"])
def test_random_rounding_takes_a_neighbour_as_often_as_it_is_near(device, state_format):
    layers = [Model(Spec("mamba2"), device).layer]
    exact, slots = plait.Pool(layers, 8, log_length=0), torch.arange(8, device=device)
    step = {"bfloat16": 2**-7, "float16": 2**-10}.get(state_format, 1.0)
    first = {"int16": 32767.0, "int8": 127.0}.get(state_format, 1.0)  # Each row's scale is then 1.
    below = 1 + step * torch.randint(100, (8, 4, 32, 31), device=device)
    exact.states[0][..., 0], exact.states[0][..., 1:] = first, below + step / 4

    def rounded(seed):
        seed = torch.tensor([seed], device=device)
        pool = plait.Pool(layers, 8, state_format=state_format, rand_seed=seed)
        exact.settle(slots, into=pool)
        return (pool.states[0][..., 1:].float() - below) / step

    ups = rounded(1)
    assert ups.unique().tolist() == [0, 1]
    assert abs(ups.mean() - 0.25) < 4 * (0.25 * 0.75 / ups.numel()) ** 0.5
    assert rounded(1).equal(ups) and not rounded(2).equal(ups)


def test_steps_round_at_random_with_the_seed_of_the_moment(device):
    states, seed = [], torch.tensor([0], device=device)
    for value in (1, 1, 2):
        torch.manual_seed(0)
        engine = Engine(
            Spec("mamba2"), device, state_format="bfloat16", max_tokens=4, rand_seed=seed
        )
        seed.fill_(value)
        for _ in range(10):
            engine.step([0, 1], [4, 4])
        states.append(engine.pool.states[0])
    assert states[0].equal(states[1]) and not states[0].equal(states[2])
