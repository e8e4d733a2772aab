"""Training loops as users write them, with both passes replayed."""

import gc

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import snncore
from compiled_models import (
    Net,
    assert_equal,
    conv,
    each,
    images,
    lif,
    logged,
    loss_of,
    norm,
    slow,
    step,
)
from snncore.compat.spikingjelly import neuron
from snncore.compiler.cuda_graphs import cuda, recording, replayer

RECORDED = "are replayed from a CUDA graph"


def body(n, x):
    spikes = n.lif(each(n.bn, each(n.conv, x)))
    return each(n.out, functional.dropout(spikes, 0.3, n.training)).mean((3, 4))


def net(body=body, **others):
    return Net(body, **{"conv": conv(), "bn": norm(), "lif": lif(), "out": conv()} | others)


def assert_same_loop(models, loop):
    """`loop(model)` returns what it saw. It runs after the steps that warm the model up."""
    found = []
    for model in models:
        torch.manual_seed(0)
        seen = [step(model, images(), seed) for seed in range(3)]
        model.zero_grad()
        seen.append(loop(model))
        found.append((seen, [p.grad for p in model.parameters()], [*model.buffers()]))
    assert_equal(*found)


def batch(model):
    return images().to(model.conv.weight).requires_grad_()


def test_results_stay_valid_after_later_steps(replays):
    def loop(model):
        return [step(model, images(), seed) for seed in range(3)]

    with logged() as log:
        assert_same_loop(replays.pair(net()), loop)
    assert (replays.count, log.count(RECORDED)) == (8, 1)


def test_gradients_accumulate_and_their_hooks_fire_once(replays):
    def loop(model):
        seen = []
        model.conv.weight.register_hook(seen.append)
        for _ in range(3):
            loss_of(model(batch(model))).backward()
        return seen

    assert_same_loop(replays.pair(net()), loop)
    assert replays.count == 8


@pytest.mark.parametrize("count", [2, 3])
def test_several_forwards_before_one_backward(count, replays):
    def loop(model):
        for _ in range(2):
            loss_of([model(batch(model)) for _ in range(count)]).backward()

    assert_same_loop(replays.pair(net()), loop)
    assert replays.count == 2 + 8


def test_a_forward_with_no_backward_holds_nothing(replays):
    def loop(model):
        model(batch(model))
        loss_of(model(batch(model))).backward()

    gc.disable()
    try:
        with logged() as log:
            assert_same_loop(replays.pair(net()), loop)
    finally:
        gc.enable()
    assert log.count(RECORDED) == 1


def test_a_second_backward(replays):
    def loop(model):
        y = model(x := batch(model))
        first = torch.autograd.grad(y.sum(), x, retain_graph=True)
        later = model(batch(model))
        y.square().sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            y.sum().backward()
        return first, later, x.grad, torch.rand(2, device=x.device)

    assert_same_loop(replays.pair(net()), loop)


def test_a_gradient_of_a_gradient_reaches_a_weight_that_is_limited(replays):
    def limited(n, x):
        with torch.no_grad():
            n.conv.weight.clamp_(-0.1, 0.1)
        return each(n.conv, x).sin()

    def loop(model):
        y = model(x := batch(model))
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        (slope.square().sum() + y.mean()).backward()

    assert_same_loop(replays.pair(net(limited)), loop)


def two_heads(n, x):
    return body(n, x), each(n.extra, x)


def test_a_backward_pass_for_each_output(replays):
    def loop(model):
        for _ in range(4):
            for y in model(batch(model)):
                loss_of(y).backward()

    assert_same_loop(replays.pair(net(two_heads, extra=conv())), loop)
    assert replays.count == 2 + 1


def test_an_unused_head_gets_no_gradient_and_no_hook(replays):
    compiled, _ = replays.pair(net(two_heads, extra=conv()))
    compiled.extra.weight.register_hook(lambda gradient: pytest.fail("the hook has run"))
    for _ in range(4):
        compiled(batch(compiled))[0].sum().backward()
    assert (compiled.extra.weight.grad, replays.count) == (None, 4)


def test_a_batch_of_gradients(replays):
    def loop(model):
        y = model(x := batch(model))
        return torch.autograd.grad(y, x, torch.stack([y, -y]).detach(), is_grads_batched=True)

    assert_same_loop(replays.pair(net(lambda n, x: each(n.conv, x).sin())), loop)


def test_outputs_keep_their_strides(replays):
    model = net(lambda n, x: (body(n, x)[:, 0], each(n.conv, x).mean(0).expand_as(x)))
    assert_same_loop(replays.pair(model), lambda model: step(model, images()))
    assert replays.count == 4


def test_an_output_that_is_a_view_of_a_tensor_changed_later(replays):
    def changed(n, x):
        view = (y := body(n, x) * 1).flatten(1)
        y.mul_(2)
        return view

    assert_same_loop(replays.pair(net(changed)), lambda model: step(model, images()))
    assert replays.count == 4


def test_a_write_through_data_leaves_the_version_alone(replays):
    def limited(n, x):
        n.conv.weight.data.clamp_(-0.1, 0.1)
        return body(n, x)

    def loop(model):
        penalty = model.conv.weight.square().sum()
        (penalty + loss_of(model(batch(model)))).backward()

    assert_same_loop(replays.pair(net(limited)), loop)
    assert replays.count == 4


def test_outputs_that_get_a_gradient_only_at_times(replays):
    def loop(model):
        seen = []
        for places in ([0], [1], [1], [1], [1], [0, 1]):
            model.zero_grad()
            outputs = model(batch(model))
            loss_of([outputs[place] for place in places]).backward()
            seen.append([p.grad for p in model.parameters()])
        return seen

    model = net(two_heads, extra=conv())
    with logged() as log:
        assert_same_loop(replays.pair(model), loop)
    assert log.count(RECORDED) == 2


class Doubled(torch.autograd.Function):
    """Autograd would call it with zeros for a gradient that never comes."""

    forward = backward = staticmethod(lambda ctx, x: 2 * x)


@pytest.mark.parametrize("usual", [[0, 1], [0]])
def test_an_input_whose_history_gets_no_gradient_for_once(usual, replays):
    def two_inputs(n, x, first, second):
        return each(n.conv, x), first.sin(), second.cos()

    compiled, _ = replays.pair(net(two_inputs))
    for places in (usual, usual, usual, [0], usual, usual, usual, [2]):
        leaves = [batch(compiled) for _ in range(3)]
        outputs = compiled(leaves[0], *map(Doubled.apply, leaves[1:]))
        loss_of([outputs[place] for place in places]).backward()
        assert [at for at, leaf in enumerate(leaves) if leaf.grad is not None] == places
    assert bool(replays.count) == (usual == [0])


ADAPTING = {
    "under no_grad": lambda tensor: torch.no_grad()(tensor.add_)(0.05),
    "through data": lambda tensor: tensor.data.add_(0.05),
}


@pytest.mark.parametrize("way", ADAPTING)
@pytest.mark.parametrize("kind", [torch.clone, nn.Parameter])
def test_a_threshold_and_a_bias_that_adapt_between_the_passes(way, kind, replays):
    """The last backward pass runs the forward pass again."""

    def gradients(model, x, adapt, passes):
        torch.manual_seed(0)
        loss = loss_of(model(x))
        for tensor in (model.lif.v_threshold, model.bn.bias, model.conv.bias):
            adapt(tensor)
        leaves = [x, *model.parameters()]
        return [torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(passes)]

    neuron = snncore.LIF(v_threshold=kind(torch.full((4, 1, 1), 0.3)))
    compiled, plain = replays.pair(net(lif=neuron))
    for passes in (1, 1, 1, 1, 2):
        plain.load_state_dict(compiled.state_dict())
        expected = gradients(plain, x := batch(plain), lambda tensor: None, passes)
        assert_equal(gradients(compiled, x, ADAPTING[way], passes), expected)
    assert replays.count == 6


@slow
def test_an_evaluation_and_a_smaller_batch_between_epochs(replays):
    def loop(model):
        seen = []
        for _ in range(4):
            seen += [step(model.train(), images(size)) for size in (2, 3)]
            with torch.no_grad():
                seen.append(model.eval()(batch(model).detach()))
        return seen

    with logged() as log:
        assert_same_loop(replays.pair(net()), loop)
    assert log.count(RECORDED) >= 3
    assert len(recording._pools) == 1


@slow
def test_autocast_and_a_gradient_scaler(replays, device):
    found = []
    for model in replays.pair(net(), torch.float32), replays.pair(net(), torch.float32):
        found.append(model[0])
    found[1].load_state_dict(found[0].state_dict())
    snncore.compile(found[1], cuda_graphs=False)
    for model in found:
        torch.manual_seed(0)
        scaler = torch.amp.GradScaler(device.type, 2.0**21)  # The first steps overflow.
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        before = model.out.weight.detach().clone()
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                loss = model(batch(model)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2.0**21
        assert not torch.equal(model.out.weight, before)
    assert_equal(*(model.state_dict() for model in found), 1e-3)
    assert replays.count == 12


@pytest.mark.parametrize("make", [lif, lambda: neuron.LIFNode(v_threshold=0.3, step_mode="m")])
def test_a_threshold_on_a_schedule(make, replays):
    def loop(model):
        seen = []
        for count in range(6):
            model.lif.v_threshold = 0.1 * count + 0.05
            seen.append(step(model, images()))
        return seen

    assert_same_loop(replays.pair(net(lif=make()), stateless=True), loop)
    assert replays.count == 2 + 8


@slow
def test_a_state_that_is_carried_from_call_to_call(replays):
    def loop(model):
        snncore.reset(model)
        for _ in range(6):
            loss_of(model(batch(model))).backward()
            model.lif.detach()
        return model.lif.carried_state["v"]

    assert_same_loop(replays.pair(net(lif=lif(stateful=True))), loop)
    assert replays.count >= 2 + 6


def test_parameters_that_are_replaced_or_limited(replays):
    def limited(n, x):
        with torch.no_grad():
            n.out.weight.clamp_(-0.1, 0.1)
        return body(n, x)

    def loop(model):
        model.conv.weight = nn.Parameter(model.conv.weight.detach() * 2)
        model.bn.bias.data = model.bn.bias.data + 1
        return [step(model, images(), seed) for seed in range(4)]

    assert_same_loop(replays.pair(net(limited)), loop)
    assert replays.count == 2 + 4


def test_a_parameter_that_moves_before_backward(replays):
    """As under FSDP, which frees it after forward and gathers it again."""

    def loop(model):
        loss, weight = loss_of(model(batch(model))), model.out.weight
        weight.untyped_storage().resize_(2 * weight.nbytes)  # It copies the values to new memory.
        loss.backward()

    assert_same_loop(replays.pair(net()), loop)
    assert replays.count == 2 + 1


def test_a_parameter_that_changes_before_backward_is_refused(replays):
    compiled, _ = replays.pair(net())
    for _ in range(3):
        step(compiled, images())
    y = compiled(batch(compiled))
    torch.optim.SGD(compiled.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="inplace operation"):
        y.sum().backward()


@slow
def test_an_input_that_is_expanded_or_sliced(replays):
    def loop(model):
        seen = []
        for _ in range(4):
            x = batch(model)
            for given in (x[0].expand_as(x), x[..., ::2]):
                seen.append(torch.autograd.grad(loss_of(model(given)), x))
        return seen

    assert_same_loop(replays.pair(net()), loop)
    assert replays.count >= 2 + 4


def test_each_side_of_a_graph_break_is_replayed(replays):
    def broken(n, x):
        y = n.lif(each(n.conv, x))
        torch._dynamo.graph_break()
        return each(n.out, y)

    assert_same_loop(replays.pair(net(broken)), lambda model: step(model, images()))
    assert replays.count == 8


@torch.library.custom_op("tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


counted.register_fake(torch.empty_like)
REFUSED = {
    "calls counted": lambda n, x: body(n, x) * counted(x.detach()).mean(),
    "shares memory": lambda n, x: ((y := body(n, x)), y.flatten(1)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_the_log_says_why_a_graph_is_not_replayed(reason, replays):
    with logged() as log:
        assert_same_loop(replays.pair(net(REFUSED[reason])), lambda model: step(model, images()))
    assert [line for line in log.lines if "without a CUDA graph" in line and reason in line]
    assert not replays.count


def test_a_recording_that_fails_costs_only_speed(replays, monkeypatch):
    def fail(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(cuda, "record", fail)
    with logged() as log:
        assert_same_loop(replays.pair(net()), lambda model: step(model, images()))
    assert log.count("recording one failed") == 1


@pytest.mark.gpu
def test_a_wait_for_the_gpu_spoils_no_later_dropout(replays):
    model = net(lambda n, x: body(n, x) * torch.tensor([2.0], device=x.device))
    with logged() as log:
        assert_same_loop(replays.pair(model), lambda model: step(model, images()))
    assert log.count("without a CUDA graph") == 1
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@slow
def test_recordings_are_few(replays, monkeypatch):
    monkeypatch.setattr(replayer, "_MAX_RECORDINGS", 2)
    compiled, plain = replays.pair(net())
    with logged() as log:
        for size in sorted([*range(2, 7)] * 3):
            assert_equal(step(compiled, x := images(size)), step(plain, x))
    assert (log.count(RECORDED), log.count("any further kind")) == (3, 1)


def test_recordings_make_room_for_a_call_that_has_none(replays, monkeypatch):
    def loop(model):
        monkeypatch.setattr(cuda, "free_bytes", lambda device: -(1 << 50))
        with torch.no_grad():
            seen = model(batch(model))
        return seen, step(model, images())

    with logged() as log:
        assert_same_loop(replays.pair(net()), loop)
    assert log.count(RECORDED) == 2


SETTINGS = {
    "cudnn": lambda: torch.backends.cudnn.flags(enabled=False),
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "stream": lambda: torch.cuda.stream(torch.cuda.Stream()),
}


@pytest.mark.gpu
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_recording_serves_only_the_settings_that_it_had(setting, replays):
    def loop(model):
        torch.cuda.synchronize()
        with SETTINGS[setting]():
            seen = step(model, images())
        torch.cuda.synchronize()
        return seen

    assert_same_loop(replays.pair(net()), loop)
    assert replays.count == 2  # Both passes of the step before.
