"""Pools over an engine's memory, of many layers, and the kernels that they list."""

import itertools

import pytest
import torch

import plait
from harness import F32, ints, listed_kernels
from pools import FAMILIES, LISTS, Engine, Model, Spec, decoded, memory_of
from test_pool_histories import SLOTS, TOKENS, Walk

GUARD = 0xA5


class Pages:
    """One buffer with a page for each slot. That holds all the layers' parts, with guard bytes
    between them, and between the rows of each if they are `padded`."""

    def __init__(self, device, padded=False, spare_columns=0, window=None, transposed=False):
        self.device, self.padded, self.transposed = device, padded, transposed
        self.spare_columns, self.window = spare_columns, window

    def __call__(self, layers, slots, **options):
        empty = plait.Pool(layers, 0, **options)
        self.buffer = torch.full((slots + 2, 1 << 17), GUARD, dtype=torch.uint8, device=self.device)
        self.owned = torch.zeros_like(self.buffer)
        self.used, memory = 16, {name: [] for name in LISTS}
        for index, name in itertools.product(range(len(layers)), LISTS):
            if getattr(empty, name):
                memory[name].append(self.take(name, getattr(empty, name)[index]))
        return plait.Pool(layers, **memory, **options)

    def take(self, name, like):
        dtype, shape = like.dtype, list(like.shape[1:])
        if name == "conv_states":
            dtype, shape[1] = self.window or dtype, shape[1] + self.spare_columns
        padding = 3 * (self.padded and name != "logs")
        size = torch.Size([*shape[:-1], shape[-1] + padding]).numel() * dtype.itemsize

        def view(buffer, dtype):
            part = buffer[1:-1, self.used : self.used + size].view(dtype)
            part = part.unflatten(1, (*shape[:-1], -1))[..., : shape[-1]]
            return part.mT if name == "states" and self.transposed else part

        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]
        # A convolution state's further columns are the engine's.
        view(self.owned, bits)[..., : like.shape[-1]] = -1
        tensor = view(self.buffer, dtype)
        self.used += size + 16 + -size % 16
        return tensor

    def fill_with_junk(self):
        junk = torch.randint(256, self.buffer.shape, dtype=torch.uint8).to(self.device)
        self.buffer.copy_(junk.where(self.owned != 0, self.buffer))

    def assert_guards(self):
        assert (self.buffer[self.owned == 0] == GUARD).all()


@pytest.mark.parametrize(
    ("family", "options", "pages"),
    [
        ("mamba2", {"state_format": "float16"}, {"spare_columns": 3}),
        ("kda", {"state_format": "byte_planes"}, {"window": F32}),
        ("delta_rule", {"state_format": "byte_planes"}, {"padded": True}),
        ("delta_rule", {"state_format": "float32", "log_length": 0}, {"transposed": True}),
    ],
    ids=str,
)
def test_only_a_slots_own_bytes_are_written(device, family, options, pages):
    pages = Pages(device, **pages)
    engine = Engine(Spec(family), device, 2, SLOTS, pool=pages, max_tokens=TOKENS, **options)
    pages.fill_with_junk()
    engine.clear([0, 1])
    engine.prefill([2, 3], [2, 0], [0, 0], [(1, 4), (0, -1)])
    engine.copy([2], [5])
    Walk(engine, 3, logged="log_length" not in options).run(25)
    pages.assert_guards()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_slot_that_was_never_cleared_harms_no_other(device, family):
    """Its results mean nothing, but whatever its cursors hold, no call leaves its bytes."""
    pages, options = Pages(device), {"state_format": "byte_planes", "max_tokens": TOKENS}
    engine = Engine(Spec(family), device, 1, 4, pool=pages, **options)
    (model,), pool, slots = engine.models, engine.pool, ints([0, 2]).to(device)
    inputs = model.inputs(model.tokens(2, TOKENS))
    for call in 3 * [
        lambda: model.layer.step(pool, state_batch_indices=slots, **inputs),
        lambda: pool.accept(slots, slots),
        lambda: pool.settle(slots),
    ]:
        pages.fill_with_junk()
        before = pages.buffer.clone()
        call()
        pages.assert_guards()
        assert pages.buffer[2::2].equal(before[2::2])


def test_a_slots_bytes_are_all_of_it(device):
    engine = Engine(Spec("delta_rule"), device, 2, state_format="byte_planes", max_tokens=TOKENS)
    memory = memory_of(engine.pool).values()
    assert engine.pool.slot_bytes == sum(tensor[0].nbytes for tensor in memory)
    engine.prefill([0, 1], [5, 5])
    engine.step([0, 1], [4, 3])
    for tensor in memory:
        tensor[2], tensor[1] = tensor[0], 0
    engine.slots[2], engine.drafts[2] = engine.slots[0], engine.drafts[0]
    engine.slots[1], engine.drafts[1] = engine.slots[3], None
    engine.accept([0, 1, 2], [1, 2, 3])
    engine.step([0, 1, 2], [4, 4, 4])


def test_a_longer_history_keeps_its_newest_inputs_last(device):
    model = Model(Spec("mamba2"), device)
    logged = plait.Pool([model.layer], 1, state_format="float16", max_tokens=TOKENS)
    longer, slot = plait.Pool([model.layer], 1, log_length=0, conv_history=4), ints([0]).to(device)
    tokens = model.tokens(1, 4)
    model.layer.step(logged, **model.inputs(tokens))
    logged.settle(slot, into=longer)
    assert longer.conv_states[0][0, :, 1:].cpu().equal(tokens[0, 1:, : model.spec.channels].T)
    assert not longer.conv_states[0][0, :, 0].any()
    logged.clear(slot)
    longer.settle(slot, into=logged)
    assert logged.conv_states[0].equal(longer.conv_states[0][..., 1:])


def test_more_layers_than_one_launch_takes(device):
    model = Model(Spec("mamba2"), device)
    layers, tokens = [model.new_layer() for _ in range(100)], model.tokens(100, 1, 4)
    pool = plait.Pool(layers, 2, state_format="float16", max_tokens=TOKENS)
    plain, first = plait.Pool(layers, 1, log_length=0), ints([0]).to(device)
    for layer, own in zip(layers, tokens, strict=True):
        layer.step(pool, **model.inputs(own))
    pool.copy(first, first + 1)
    pool.clear(first)
    pool.accept(first + 1, first + 2)
    pool.settle(first + 1, into=plain)
    assert not any(tensor[0].any() for tensor in memory_of(pool).values())
    for index in (0, 47, 48, 95, 96, 99):
        history = model.run(model.empty(), tokens[index, 0, :2])[0][-1]
        torch.testing.assert_close(decoded(plain, index, 0), history.state, rtol=0.02, atol=0.01)
        assert plain.conv_states[index][0].cpu().double().equal(history.window)
    assert "each 96 layers" in plait.explain(pool.clear, first, target="sm_90").notes[0]


def calls_of_an_engine(model, pool, logged):
    """Each is a method and its arguments."""

    def inputs(*lead):
        return {
            n: x.expand(*lead, -1) for n, x in model.inputs(model.tokens(*[1] * len(lead))).items()
        }

    pdl = {"enable_pdl": True}
    for batch, dtype in [(1, torch.int64), (7, torch.int32), (300, torch.int32)]:
        slots, offsets = torch.zeros(batch, dtype=dtype), torch.zeros(batch + 1, dtype=dtype)
        given = {"pool": pool, "state_batch_indices": slots}
        tree = [{"retrieve_parent_token": slots[:, None].expand(-1, TOKENS)}] * logged
        for more in [{}, pdl, pdl | {"early_state_load": True}, *tree]:
            yield model.layer.step, given | more | inputs(batch)
            yield model.layer.step, given | more | inputs(batch, 3)
            yield model.layer.step, given | more | inputs(batch) | {"cu_seqlens": offsets}
        checkpoints = {"checkpoint_offsets": slots, "checkpoint_indices": slots}
        for more in [{}, pdl, {"has_initial_state": slots.bool()}, checkpoints]:
            for tokens in (1, 30 * batch):
                packed = {"query_start_loc": offsets} | inputs(tokens)
                yield model.layer.prefill, given | more | packed
    yield model.layer.step, {"pool": pool} | inputs(1)
    yield model.layer.prefill, {"pool": pool} | inputs(9)
    yield pool.clear, {"state_batch_indices": slots}
    yield pool.copy, {"state_batch_indices": slots, "dst_state_batch_indices": slots}
    yield pool.settle, {"state_batch_indices": slots}
    if logged:
        yield pool.accept, {"state_batch_indices": slots, "num_accepted_tokens": slots}


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "options", [{"state_format": "byte_planes"}, {}, {"log_length": 0}], ids=str
)
@pytest.mark.parametrize(
    "spec",
    [
        Spec("mamba2", 16, 64, 128, 2),
        Spec("mamba2", 16, 64, 128, 2, z="apart", shifted=True),
        Spec("delta_rule", 8, 128, 128, 4, interleaved=True),
        Spec("delta_rule", 8, 128, 128, 4, z="apart", shifted=True),
        Spec("kda", 4, 128, 128, 4),
    ],
    ids=str,
)
def test_a_layer_lists_every_kernel_that_its_calls_need(spec, options, target):
    model = Model(spec)
    pool, empty = (plait.Pool([model.layer], n, max_tokens=TOKENS, **options) for n in (2, 0))
    listed = set(model.layer.kernels(pool, target))
    assert listed == set(model.layer.kernels(empty, target))
    for method, call in calls_of_an_engine(model, pool, "log_length" not in options):
        assert listed_kernels(method, call, target) <= listed, (method.__name__, list(call))
    alone = {"pool": None} | model.inputs(model.tokens(9))
    listed = set(model.layer.kernels(None, target))
    assert listed_kernels(model.layer.prefill, alone, target) <= listed
