"""Layers and pools under torch.compile, as operators, in CUDA graphs, and with gradients on."""

import dataclasses

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

import plait
import plait.torch_ops
from harness import captured, ints
from listing import METHODS
from plait._native import library
from pools import Model, Spec
from test_torch_ops import NO_GRADIENTS, compiled

pytestmark = pytest.mark.usefixtures("quick_inductor")
OPERATORS = [f"{owner.__name__.lower()}_{name}" for owner in METHODS for name in METHODS[owner]]


@dataclasses.dataclass
class Server:
    models: list
    pool: plait.Pool
    plain: plait.Pool

    @classmethod
    def on(cls, device):
        torch.manual_seed(1)
        models = [Model(Spec("delta_rule"), device) for _ in range(2)]
        layers = [model.layer for model in models]
        pool = plait.Pool(layers, 20, state_format="byte_planes", max_tokens=4)
        return cls(models, pool, plait.Pool(layers, 20, log_length=0))

    def requests(self, count):
        model = self.models[0]
        slots = torch.randperm(20).int().to(model.device)
        return {
            "prompts": model.inputs(model.tokens(3 * count)),
            "drafts": model.inputs(model.tokens(count, 4)),
            "offsets": 3 * torch.arange(count + 1, device=model.device),
            "slots": slots[:count].clone(),
            "forks": slots[count : 2 * count].clone(),
            "counts": torch.randint(1, 5, (count,)).to(model.device),
        }

    def serve(self, requests):
        """Every operation, in an order that no tensor of theirs gives away."""
        pool, slots, forks = self.pool, requests["slots"], requests["forks"]
        layers, outputs = [model.layer for model in self.models], []
        for layer in layers:
            layer.prefill(
                pool, state_batch_indices=slots, query_start_loc=requests["offsets"],
                **requests["prompts"],
            )  # fmt: skip
            outputs.append(layer.step(pool, state_batch_indices=slots, **requests["drafts"]))
        pool.copy(slots, forks)
        pool.accept(forks, requests["counts"])
        pool.clear(slots)
        pool.settle(forks, into=self.plain, dst_state_batch_indices=slots)
        outputs.append(layers[1].prefill(None, **requests["prompts"]))
        return [*outputs, layers[0].step(pool, state_batch_indices=forks, **requests["drafts"])]

    def assert_same_memory(self, other):
        """A log's unused bytes may be anything. Its others show in the outputs."""
        for pools in ((self.pool, other.pool), (self.plain, other.plain)):
            lists = ([pool.states, pool.conv_states, pool.state_scales] for pool in pools)
            torch.testing.assert_close(*lists, rtol=0, atol=0)


def assert_serves_as_eager(run, server, eager, requests):
    torch.testing.assert_close(run(requests), eager.serve(requests), rtol=0, atol=0)
    server.assert_same_memory(eager)


def test_inductor_keeps_every_call_and_their_order(device):
    server, eager = Server.on(device), Server.on(device)
    run = compiled(server.serve, "inductor")
    _, (code,) = run_and_get_code(assert_serves_as_eager, run, server, eager, server.requests(3))
    assert all(f"torch.ops.plait.{name}." in code for name in OPERATORS)


def test_one_graph_serves_every_batch_and_any_pool(device):
    run = compiled(Server.serve, dynamic=True)
    for count, stance in ((5, "default"), (7, "fail_on_recompile")):
        server, eager = Server.on(device), Server.on(device)
        with torch.compiler.set_stance(stance):
            serve = run.__get__(server)
            assert_serves_as_eager(serve, server, eager, server.requests(count))


def recorded_calls(server):
    """The operators that tracing records, with the arguments of one of each."""
    requests, seen = server.requests(3), {}

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", "") == "plait":
                seen.setdefault(target._opname, (target, args))
            return super().call_function(target, args, kwargs)

    Recorder(make_fx(lambda given: server.serve(given))(requests)).run(requests)
    return seen


def test_each_operator_declares_what_compilers_need(device):
    """opcheck's other tests compare results of repeated calls, which a pool's would not give."""
    server = Server.on(device)
    calls = recorded_calls(server)
    assert set(calls) == set(OPERATORS)
    for operator, arguments in calls.values():
        for argument in arguments:
            if isinstance(argument, torch.Tensor) and argument.is_floating_point():
                argument.nan_to_num_()
        checks = ("test_schema", "test_autograd_registration", "test_faketensor")
        torch.library.opcheck(operator, arguments, test_utils=checks)


def test_an_operator_names_each_argument_as_the_binding_does():
    server = Server.on("cpu")
    for name, (operator, given) in recorded_calls(server).items():
        pairs = zip(operator._schema.arguments, given, strict=True)
        names, good = zip(*((a.name, v) for a, v in pairs if "_order" not in a.name), strict=True)
        for i, argument in enumerate(names):
            with pytest.raises(TypeError, match=f"^{argument} is "):
                getattr(library, name)(*good[:i], object(), *good[i + 1 :])


def copy_into(static, fresh):
    for name, value in fresh.items():
        copy_into(static[name], value) if isinstance(value, dict) else static[name].copy_(value)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_requests():
    server, eager = Server.on("cuda"), Server.on("cuda")
    static, outputs = server.requests(3), []
    graph = captured(lambda: outputs.extend(server.serve(static)))

    def replay(requests):
        copy_into(static, requests)
        graph.replay()
        return outputs

    for _ in range(6):
        assert_serves_as_eager(replay, server, eager, server.requests(3))


@pytest.mark.gpu
def test_inductors_own_cuda_graphs_need_nothing_marked():
    server, eager = Server.on("cuda"), Server.on("cuda")
    run = compiled(server.serve, "inductor", mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for _ in range(4):  # Warm-up, capture and replays.
        assert_serves_as_eager(run, server, eager, server.requests(3))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("source", ["projection", "ba", "conv_weight", "A_log", "norm_weight"])
@pytest.mark.parametrize("method", ["step", "prefill"])
def test_a_gradient_by_an_input_or_a_weight_raises(method, source):
    model = Model(Spec("delta_rule"))
    pool, inputs = plait.Pool([model.layer], 3), model.inputs(model.tokens(3))
    trained = (inputs | model.weights)[source].requires_grad_()

    def run():
        pool.clear(ints([0, 1, 2]))
        return getattr(model.layer, method)(pool, **inputs)

    with torch.no_grad():
        expected = run()
        assert not expected.requires_grad
    out = run()
    assert out.equal(expected)
    # With the second term, a gradient that left plait out would be wrong and not absent.
    with pytest.raises(RuntimeError, match=NO_GRADIENTS):
        (out.sum() + trained.sum()).backward()
    if method == "step":
        with pytest.raises(RuntimeError, match=NO_GRADIENTS):
            compiled(run)()
        with torch.no_grad():
            assert compiled(run)().equal(expected)


def test_a_pool_that_was_made_in_inference_mode_serves_outside_it():
    with torch.inference_mode():
        server = Server.on("cpu")
    assert_serves_as_eager(compiled(server.serve), server, Server.on("cpu"), server.requests(2))
