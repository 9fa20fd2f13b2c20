"""A slot's life through the separate functions, by the rules that their documentation gives."""

import pytest
import torch

import conv
import plait
from harness import F32, Backend, assert_only_writes, assert_same_bytes, copied, ints
from layers import DeltaRule, Mamba2, expected_writes
from logs import FAMILIES, SHAPE, Pool, new_log
from plait.bench.reference import relative_error
from test_conv_update import make_call as make_conv_call

families = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
layers = pytest.mark.parametrize("family", [Mamba2, DeltaRule], ids=lambda family: family.__name__)
ERROR = 2e-5


@families
@pytest.mark.parametrize("empty", [0, [0, 0]], ids=["T=0", "packed"])
def test_a_step_of_no_tokens_honours_its_count(device, family, empty):
    pool = Pool(Backend(device), family)
    pool.step([2, 0], 4)
    pool.step([2, 0], empty, **pool.accept([2, 0], [2, 0], by_path=False))
    pool.flush([0, 2])


@families
def test_a_step_of_no_tokens_honours_its_path_until_a_later_one(device, family):
    pool = Pool(Backend(device), family, length=16)
    pool.step([0, 1, 2], 6, retrieve_parent_token=ints([[-1, 0, 0, 1, 2, 2]] * 3))
    accepted = pool.accept([0, 1, 2], [3, 0, 4])
    pool.step([0, 1, 2], [0, 0, 2], **accepted, enable_pdl=True, early_state_load=True)
    pool.step([0, 2])
    pool.flush([1], **pool.accept([1], [4]))
    pool.flush([0, 2])


@pytest.mark.parametrize("layer", [None, Mamba2, DeltaRule], ids=["conv", "mamba2", "delta_rule"])
def test_a_step_of_no_tokens_passes_the_accepted_window_on(device, layer):
    options = {
        "cu_seqlens": ints([0, 0, 0, 2]),
        "state_batch_indices": ints([[0, 0, 0], [1, 1, 1], [2, 2, 2]]),
        "dst_state_batch_indices": ints([3, 1, 2]),
        "num_accepted_tokens": ints([3, 2, 1]),
    }
    if layer:
        call = layer.make_call((2,), slots=4, inputs=F32, **options)
        op, writes = layer.op, expected_writes(layer, call)
    else:
        call = make_conv_call((2,), slots=4, columns=7, **options)
        op, writes = plait.causal_conv1d_update, conv.expected_writes(call)
    live = copied(call, device)
    op(**live)
    assert_only_writes(call, live, writes)
    assert torch.equal(live["conv_state"][3, :, :3].cpu(), call["conv_state"][0, :, 2:5])


class Request:
    """One slot of a fused layer with a log, beside a float64 model of the tokens that it kept."""

    def __init__(self, family, device):
        self.family, self.device = family, device
        call = self.call = family.make_call((1, 4), inputs=F32)
        sizes = *call["state"].shape[1:], 2
        log = new_log(1, sizes, F32, recurrence="mamba2" if family is Mamba2 else "delta_rule")
        pools = {"state": call["state"], "conv_state": call["conv_state"], "log": log}
        self.live, self.slot = copied(pools, device), ints([0]).to(device)
        self.kept = {name: call[name].double() for name in ("state", "conv_state")}

    def count(self, count):
        return {"num_accepted_tokens": ints([count]).to(self.device)} if count else {}

    def step(self, count, tokens=4, keep=4):
        """The model moves on by `keep` of the tokens."""
        fresh = self.family.make_call((1, 4), inputs=F32)

        def first(n):
            by_token = fresh.keys() & {"projection", "ba", "out"}
            return self.call | {name: fresh[name][:, :n] for name in by_token}

        out = self.family.op(**copied(first(tokens), self.device) | self.live, **self.count(count))
        if tokens:
            (*_, expected), *_ = expected_writes(self.family, first(tokens) | self.kept)
            assert relative_error(out.cpu(), expected) < ERROR
            _, *writes = expected_writes(self.family, first(keep) | self.kept)
            for name, index, value in writes:
                self.kept[name][index] = value

    def flush(self, count=None):
        plait.flush(self.live["state"], self.live["log"], self.slot, **self.count(count))

    def move_window(self, count, **logs):
        windows = [self.live["conv_state"]]
        plait.copy_states([], self.slot, self.slot, conv_pools=windows, **self.count(count), **logs)

    def assert_ready_for_a_prefill(self):
        assert relative_error(self.live["state"].cpu(), self.kept["state"]) < ERROR
        windows = self.live["conv_state"].cpu().double(), self.kept["conv_state"]
        assert torch.equal(*(window[..., :3] for window in windows))
        assert not self.live["log"][:, :, 0].view(torch.int32).any()


@layers
def test_flushing_and_moving_the_window_settle_drafts(device, family):
    request = Request(family, device)
    request.step(1, keep=3)
    request.flush(3)
    request.move_window(3)
    request.assert_ready_for_a_prefill()


@layers
def test_from_steps_with_counts_to_steps_without_and_back(device, family):
    request = Request(family, device)
    request.step(1, keep=2)
    request.move_window(2, logs=[request.live["log"]])
    request.step(None)
    request.flush()
    request.step(1, keep=3)
    request.step(3)


@layers
def test_a_count_is_repeated_until_a_copy_spends_it(device, family):
    request = Request(family, device)
    request.step(1, keep=3)
    request.step(3, tokens=0)
    request.step(3, keep=2)
    request.flush(2)
    request.step(2, keep=3)
    request.step(3, tokens=0)
    request.flush()
    request.move_window(3)
    request.assert_ready_for_a_prefill()
    request.step(1, keep=2)
    request.move_window(2, logs=[request.live["log"]])
    request.step(1)


@families
def test_a_used_slot_takes_a_cached_prefix_or_a_new_request(device, family):
    pool = Pool(Backend(device), family)
    pool.step([0, 1, 2, 3], 3)
    state, log = pool.live["state"], pool.live["log"]
    slot, cached = ints([[0], [1], [2], [3]]).to(device), torch.randn_like(state[:1])
    plait.copy_states([state], slot[0], slot[1], logs=[log])
    plait.reset_states(state, None, slot[2:, 0], ints([0, 0]).to(device), log=log)
    plait.copy_states([state], slot[0], slot[2], sources=[cached])
    pool.model[1], pool.model[2], pool.model[3] = pool.model[0], cached[0].cpu(), 0
    pool.step([0, 1, 2, 3])
    pool.flush([0, 1, 2, 3])


@families
@pytest.mark.parametrize("axis", [0, 1], ids=["more slots", "more heads"])
def test_one_flush_serves_stacked_layers(device, family, axis):
    pools = [Pool(Backend(device), family, SHAPE, slots=2) for _ in range(3)]
    for pool in pools:
        pool.step([0, 1], 3)

    def stacked():
        by_name = {name: [pool.live[name] for pool in pools] for name in ("state", "log")}
        return {name: torch.stack(by_name[name], axis).flatten(axis, axis + 1) for name in by_name}

    together = stacked()
    plait.flush(**together, state_batch_indices=ints([1] if axis else [1, 3, 5]).to(device))
    for pool in pools:
        pool.flush([1])
    assert_same_bytes(together, stacked())
