"""Layers with random weights, and a float64 model of each over a request's whole history."""

import dataclasses

import torch
from torch.nn.functional import silu, softplus

import plait
from harness import BF16, F16, F32, ints
from plait._native import tuned
from plait.bench.reference import relative_error

FAMILIES = ("mamba2", "delta_rule", "kda")
#: What each format may add to an output's relative error, from the bits that a step reads of it.
FORMAT_ERRORS = {
    "float32": 3e-5,
    "int16": 2e-4,
    "float16": 1e-3,
    "bfloat16": 8e-3,
    "byte_planes": 1.5e-2,
    "int8": 3e-2,
}
#: A few roundings to the inputs' dtype.
INPUT_ERRORS = {F32: 0, F16: 1.5e-3, BF16: 1e-2}
FORMATS = list(FORMAT_ERRORS)
LISTS = ("states", "conv_states", "logs", "state_scales")


@dataclasses.dataclass(frozen=True)
class Spec:
    family: str
    heads: int = 4
    head_dim: int = 32
    dstate: int = 32
    groups: int = 2
    dtype: torch.dtype = BF16
    width: int = 4
    #: Where z is: "projection", "apart", or with no gate "unused" or "absent".
    z: str = "projection"
    normed: bool = True
    interleaved: bool = False
    #: Inputs start one element into rows of an odd length.
    shifted: bool = False
    options: tuple = ()

    @property
    def rows(self):
        return self.heads * self.head_dim

    @property
    def channels(self):
        return self.rows + 2 * self.groups * self.dstate

    def __str__(self):
        changed = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return "-".join(f"{f.name}={getattr(self, f.name)}" for f in changed).partition("=")[2]


class Model:
    """A token is one vector: the convolution's channels, z, then dt, or b and a."""

    def __init__(self, spec, device="cpu"):
        s = self.spec = spec
        self.device, self.mamba = device, s.family == "mamba2"
        self.decays = s.heads * (s.dstate if s.family == "kda" else 1)
        self.sizes = [s.channels, s.rows, 0 if self.mamba else s.heads, self.decays]
        norm_size = s.rows if self.mamba else s.head_dim
        # Memories of tens of tokens, so that a lost or repeated token shows.
        self.weights = {
            "conv_weight": (torch.randn(s.channels, s.width) / 2).to(s.dtype),
            "conv_bias": (torch.randn(s.channels) / 4).to(s.dtype),
            "dt_bias": (torch.rand(self.decays) - 2).to(s.dtype),
            "norm_weight": (1 + torch.rand(norm_size)).to(s.dtype) if s.normed else None,
        }
        self.options = {"gate_activation": None} if s.z in ("unused", "absent") else {}
        if self.mamba:
            self.weights |= {"A": -torch.rand(s.heads) / 2, "D": torch.randn(s.heads) / 4}
            self.options |= {"head_dim": s.head_dim, "dstate": s.dstate}
        else:
            self.weights["A_log"] = -1 - 2 * torch.rand(s.heads)
            self.options |= {"key_dim": s.dstate, "value_dim": s.head_dim}
        self.options |= dict(s.options) | ({"interleaved": True} if s.interleaved else {})
        self.layer = self.new_layer()

    def new_layer(self, **changes):
        kinds = plait.Mamba2Layer, plait.GatedDeltaNetLayer, plait.KdaLayer
        weights = {n: w if w is None else w.to(self.device) for n, w in self.weights.items()}
        return kinds[FAMILIES.index(self.spec.family)](**weights | self.options | changes)

    def tokens(self, *lead):
        return torch.randn(*lead, sum(self.sizes)).to(self.spec.dtype)

    def inputs(self, tokens):
        """As the layer takes them."""
        inputs = self.aligned_inputs(tokens)
        if self.spec.shifted:
            return {name: torch.cat([x[..., :1], x], -1)[..., 1:] for name, x in inputs.items()}
        return inputs

    def aligned_inputs(self, tokens):
        s = self.spec
        mixed, z, b, a = tokens.to(self.device).split(self.sizes, -1)
        held = [z] * (s.z in ("projection", "unused"))
        apart = {"z": z.contiguous()} if s.z == "apart" else {}
        if self.mamba:
            return {"projection": torch.cat([*held, mixed, a], -1)} | apart

        def joined(*parts):
            groups = s.groups if s.interleaved else 1
            return torch.cat([part.unflatten(-1, (groups, -1)) for part in parts], -1).flatten(-2)

        q, k, v = mixed.split([s.groups * s.dstate] * 2 + [s.rows], -1)
        together = s.family == "delta_rule" and not apart
        gates = {"ba": joined(b, a)} if together else {"b": b, "a": a}
        return {"projection": joined(q, k, v, *held)} | gates | apart

    def empty(self):
        s = self.spec
        return History(
            torch.zeros(s.heads, s.head_dim, s.dstate).double(),
            torch.zeros(s.channels, s.width - 1).double(),
        )

    def advance(self, past, token):
        """Returns the history with one more token, and that token's output."""
        s, option = self.spec, self.options.get
        w = {name: value.double() for name, value in self.weights.items() if value is not None}
        mixed, z, b, a = token.double().split(self.sizes)
        window = torch.cat([past.window, mixed[:, None]], 1)
        mixed = (window * w["conv_weight"]).sum(1) + w.get("conv_bias", 0)
        mixed = silu(mixed) if option("conv_activation", "silu") else mixed
        mixed, vectors = mixed.to(s.dtype).double(), s.groups * s.dstate

        def by_head(vector):
            return vector.view(s.groups, 1, s.dstate).repeat_interleave(s.heads // s.groups, 0)

        if self.mamba:
            x, B, C = mixed.split([s.rows, vectors, vectors])
            x = x.view(s.heads, s.head_dim)
            dt = softplus(a + w["dt_bias"]).clamp(*option("dt_limit", (0, torch.inf)))[:, None]
            state = past.state * (w["A"][:, None] * dt).exp()[..., None]
            state = state + (dt * x)[..., None] * by_head(B)
            y = (state * by_head(C)).sum(2) + w["D"].view(s.heads, -1) * x
        else:
            q, k, v = mixed.split([vectors, vectors, s.rows])
            q, k = by_head(q), by_head(k)
            if option("use_qk_l2norm", True):
                q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
            rate, a = w["A_log"].exp()[:, None, None], (a + w["dt_bias"]).view(s.heads, 1, -1)
            bound = option("lower_bound")
            state = (
                past.state * (bound * (rate * a).sigmoid() if bound else -rate * softplus(a)).exp()
            )
            beta = option("beta_scale", 1) * b.sigmoid()[:, None]
            state = state + (beta * (v.view(s.heads, -1) - (state * k).sum(2)))[..., None] * k
            y = (state * q).sum(2) * option("scale", s.dstate**-0.5)
        return History(state, window[:, 1:]), self.finish(y.flatten(), z, w.get("norm_weight"))

    def finish(self, y, z, weight):
        s, option = self.spec, self.options.get
        gate = {"silu": silu(z), "sigmoid": z.sigmoid(), None: 1}[option("gate_activation", "silu")]
        if weight is None:
            return y * gate
        first = option("norm_before_gate", not self.mamba)
        size = option("norm_group_size", s.rows // s.groups) if self.mamba else s.head_dim
        y = (y if first else y * gate).view(-1, size)
        y = y / (y.square().mean(1, keepdim=True) + option("norm_eps", 1e-6)).sqrt()
        return (y.view(-1, len(weight)) * weight).flatten() * (gate if first else 1)

    def run(self, past, tokens, parents=None):
        """The history after each token, and the outputs."""
        histories, outputs = [], [torch.zeros(0, self.spec.rows).double()]
        for t, token in enumerate(tokens):
            parent = t - 1 if parents is None else parents[t]
            history, y = self.advance(past if parent < 0 else histories[parent], token)
            histories.append(history)
            outputs.append(y[None])
        return histories, torch.cat(outputs)


@dataclasses.dataclass(frozen=True)
class History:
    """All that a request's tokens leave behind."""

    state: torch.Tensor
    window: torch.Tensor


def memory_of(pool):
    return {f"{name}[{i}]": t for name in LISTS for i, t in enumerate(getattr(pool, name))}


def offsets_of(lengths):
    return ints([0, *lengths]).cumsum(0).int()


class Engine:
    """Makes calls on a pool and on the model of it, and holds each result against the model's."""

    def __init__(self, spec, device="cpu", layers=1, slots=4, tuning=(), pool=None, **options):
        """`pool` makes one over memory of its own, as `plait.Pool` would."""
        self.device, self.tuning = device, dict(tuning)
        self.models = [Model(spec, device) for _ in range(layers)]
        made = [model.layer for model in self.models]
        self.pool = (pool or plait.Pool)(made, slots, **options)
        state_format = options.get("state_format", "float32")
        self.bound = FORMAT_ERRORS[state_format] + INPUT_ERRORS[spec.dtype]
        if (
            device != "cpu"
        ):  # Tensor cores take the queries to 16 bits too, as the log has the keys.
            self.bound += FORMAT_ERRORS["float32"]
        #: For each slot, each layer's history; and while it has drafts, those after each.
        self.slots = [[model.empty() for model in self.models] for _ in range(slots)]
        self.drafts = {}

    def on_device(self, values):
        return ints(values).to(self.device)

    def is_live(self, slot):
        return 0 <= slot < len(self.slots)

    def assert_close(self, result, expected):
        if expected.any():
            error = relative_error(result.cpu(), expected)
            assert error < self.bound, f"off by {error:.2g}"
        else:
            assert not result.any()

    def assert_outputs(self, out, lengths, expected):
        """Rows past the last sequence belong to none."""
        *owned, rest = out.flatten(0, -2).split([*lengths, out[..., 0].numel() - sum(lengths)])
        for rows, wanted in zip(owned, expected, strict=True):
            self.assert_close(rows, wanted)
        assert not rest.any()

    def poisoned(self, model, slots, lengths, spare):
        """Packed tokens. Those of pads, and the spare ones, are NaN."""
        parts = [model.tokens(length) for length in (*lengths, spare)]
        for part, slot in zip(parts, (*slots, -1), strict=True):
            if not self.is_live(slot):
                part.fill_(torch.nan)
        return parts[:-1], torch.cat(parts)

    def step(self, slots, lengths, parents=None, packed=False, **options):
        """`parents` has a row for each sequence."""
        packed = packed or len(set(lengths)) != 1
        if packed:
            options["cu_seqlens"] = offsets_of(lengths).to(self.device)
        if parents is not None:
            options["retrieve_parent_token"] = self.on_device(parents)
        drafts = {
            slot: [] for slot, n in zip(slots, lengths, strict=True) if n and self.is_live(slot)
        }
        for index, model in enumerate(self.models):
            parts, tokens = self.poisoned(model, slots, lengths, spare=2 * packed)
            if not packed:
                tokens = tokens.unflatten(0, (len(slots), lengths[0])).squeeze(1)
            out = torch.full((*tokens.shape[:-1], model.spec.rows), torch.nan, device=self.device)
            out = out.to(tokens.dtype)
            with tuned(**self.tuning):
                model.layer.step(
                    self.pool, state_batch_indices=self.on_device(slots), out=out,
                    **model.inputs(tokens), **options,
                )  # fmt: skip
            expected = [torch.zeros(1)] * len(slots)
            for i, slot in enumerate(slots):
                if slot in drafts:
                    past = self.slots[slot][index]
                    histories, expected[i] = model.run(past, parts[i], parents and parents[i])
                    drafts[slot].append(histories)
            self.assert_outputs(out, lengths, expected)
        for slot, by_layer in drafts.items():
            self.drafts[slot] = [list(histories) for histories in zip(*by_layer, strict=True)]
            self.slots[slot] = self.drafts[slot][-1]

    def accept(self, slots, counts, paths=None):
        given = {} if paths is None else {"accepted_token_indices": self.on_device(paths)}
        self.pool.accept(self.on_device(slots), self.on_device(counts), **given)
        for i, slot in enumerate(slots):
            if drafts := self.drafts.pop(slot, None):
                last = min(max(counts[i], 1), len(drafts)) - 1
                self.slots[slot] = drafts[last if paths is None else paths[i][last]]

    def prefill(self, slots, lengths, resumes=None, checkpoints=None, **options):
        """`checkpoints` has an offset and a slot for each sequence."""
        if resumes is not None:
            options["has_initial_state"] = self.on_device(resumes)
        if checkpoints is not None:
            offsets, targets = self.on_device(checkpoints).T
            options |= {"checkpoint_offsets": offsets, "checkpoint_indices": targets}
        results = {}
        for index, model in enumerate(self.models):
            parts, tokens = self.poisoned(model, slots, lengths, spare=1)
            out = model.layer.prefill(
                self.pool, state_batch_indices=self.on_device(slots), **model.inputs(tokens),
                query_start_loc=offsets_of(lengths).to(self.device), **options,
            )  # fmt: skip
            expected = [torch.zeros(1)] * len(slots)
            for i, slot in enumerate(slots):
                if not self.is_live(slot):
                    continue
                past = self.slots[slot][index] if resumes is None or resumes[i] else model.empty()
                histories, expected[i] = model.run(past, parts[i])
                histories.insert(0, past)
                results.setdefault(slot, []).append(histories[-1])
                offset, target = checkpoints[i] if checkpoints else (0, -1)
                if offset > 0 and self.is_live(target):
                    results.setdefault(target, []).append(histories[min(offset, lengths[i])])
            self.assert_outputs(out, lengths, expected)
        for slot, histories in results.items():
            self.slots[slot] = histories
            self.drafts.pop(slot, None)

    def copy(self, sources, destinations):
        self.pool.copy(self.on_device(sources), self.on_device(destinations))
        for source, destination in zip(sources, destinations, strict=True):
            if self.is_live(source) and self.is_live(destination):
                self.slots[destination] = self.slots[source]
                self.drafts[destination] = self.drafts.get(source)

    def clear(self, slots):
        self.pool.clear(self.on_device(slots))
        for slot in filter(self.is_live, slots):
            self.slots[slot] = [model.empty() for model in self.models]
            self.drafts.pop(slot, None)

    def settle(self, slots):
        self.pool.settle(self.on_device(slots))
        for slot in filter(self.is_live, slots):
            self.drafts.pop(slot, None)
            self.assert_settled(self.pool, slot, slot)

    def export(self, slots):
        plain = plait.Pool([model.layer for model in self.models], len(slots), log_length=0)
        self.pool.settle(self.on_device(slots), into=plain)
        for row, slot in enumerate(slots):
            if self.is_live(slot):
                self.assert_settled(plain, row, slot)

    def assert_settled(self, pool, row, slot):
        for index, history in enumerate(self.slots[slot]):
            self.assert_close(decoded(pool, index, row), history.state)
            columns = history.window.shape[1]
            assert pool.conv_states[index][row, :, :columns].cpu().double().equal(history.window)


def decoded(pool, layer, slot):
    """A settled state, by the formats as docs/layers.md gives them."""
    stored = pool.states[layer][slot].cpu()
    if not pool.state_scales:
        return stored.double()
    scales = pool.state_scales[layer][slot].cpu().double()
    if scales.shape[1] == stored.shape[1] and pool.state_scales[0].dtype == F32:
        return stored.double() * scales[..., None]
    high, low = stored.chunk(2, 1)
    rows, columns = scales.split([high.shape[1], high.shape[2]], 1)
    values = high.double() + (low.view(torch.uint8).double() - 128) / 256
    return values * rows[:, :, None] * columns[:, None]
