"""What the vLLM plug-in assumes of layers and pools, at real head sizes. It needs no vLLM."""

import pytest
import torch

import plait
from plait.integrations._engine import has_pdl
from plait.integrations.vllm._layout import Layout, gated_delta_net_layer, mamba2_layer

HEADS = 4


class Rank:
    """A layer over pages that hold NaN, as a freed block may."""

    def __init__(self, family, layout, device):
        torch.manual_seed(0)
        self.device, self.delta_rule = torch.device(device), family == "delta rule"
        channels = 2 * 2 * 128 + HEADS * 128 if self.delta_rule else HEADS * 64 + 2 * 128
        weights = {"conv_weight": self.random(channels, 4) / 2, "dt_bias": self.random(HEADS)}
        slow = torch.full((HEADS,), -4.0, device=device)
        if self.delta_rule:
            weights |= {"A_log": slow, "norm_weight": self.random(128)}
            self.layer, self.width = (
                gated_delta_net_layer(weights, 128, 128),
                channels + HEADS * 128,
            )
        else:
            weights |= {"A": -slow.exp(), "norm_weight": self.random(HEADS * 64)}
            self.layer, self.width = mamba2_layer(weights, 64, 128), channels + HEADS * 65
        size = layout.page_bytes(self.layer)
        self.pages = torch.full((4, size + 16), 255, dtype=torch.uint8, device=device)[:, :size]
        self.pool = layout.pool_over_pages([self.layer], [self.pages])

    def random(self, *shape):
        return torch.randn(shape).to(self.device, torch.bfloat16)

    def ints(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def tokens(self, count):
        return self.random(count, self.width + 2 * HEADS)

    def _run(self, call, tokens, slots, **options):
        if self.delta_rule:
            options["ba"] = tokens[:, self.width :]
        return call(
            self.pool, tokens[:, : self.width], self.ints(*slots), enable_pdl=has_pdl(self.device),
            **options,
        )  # fmt: skip

    def prefill(self, tokens, slots, offsets, resumed):
        return self._run(
            self.layer.prefill, tokens, slots, query_start_loc=self.ints(*offsets),
            has_initial_state=self.ints(*resumed).bool(),
        )  # fmt: skip

    def step(self, tokens, slot):
        return self._run(self.layer.step, tokens, [slot], cu_seqlens=self.ints(0, len(tokens)))


families = pytest.mark.parametrize("family", ["mamba2", "delta rule"])


@families
@pytest.mark.parametrize("state_format", ["float32", "byte_planes"])
def test_a_pages_bytes_are_a_whole_slot(device, family, state_format):
    rank = Rank(family, Layout(state_format, max_tokens=4), device)
    rank.prefill(rank.tokens(20), [1], [0, 20], [0])
    for kept in (3, 4, 1, 4, 4, 2):
        rank.step(rank.tokens(4), 1)
        rank.pages[2] = rank.pages[1]
        rank.pool.copy(rank.ints(1, 0), rank.ints(3, 0))
        rank.pool.accept(rank.ints(1, 2, 3, 0), rank.ints(kept, kept, kept, -60))
        following = rank.tokens(1)
        first, *copies = (rank.step(following, slot) for slot in (1, 2, 3))
        assert first.isfinite().all()
        assert all(torch.equal(first, copy) for copy in copies)
    assert (rank.pages[0] == 255).all()


@families
def test_cuts_at_multiples_of_64_keep_the_bits_in_batch_invariant_mode(device, family, request):
    request.addfinalizer(lambda: plait.set_batch_invariant(False))
    plait.set_batch_invariant(True)
    rank = Rank(family, Layout("float32"), device)
    prompt, other, following = rank.tokens(230), rank.tokens(9), rank.tokens(1)
    whole = rank.prefill(prompt, [1], [0, 230], [0])
    pieces = [
        rank.prefill(torch.cat([other, piece]), [3, 2], [0, 9, 9 + len(piece)], [0, index > 0])[9:]
        for index, piece in enumerate(prompt.tensor_split([64, 192]))
    ]
    assert torch.equal(torch.cat(pieces), whole)
    assert torch.equal(rank.step(following, 1), rank.step(following, 2))
