"""What a loop may do, and still give the plain model's results."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snncore
from compiled_models import assert_equal, logged, pair
from loop_styles import fire, lif
from looping import BATCH, LIFTED, SIZE, STEPS, assert_loops_as_plain, net, outcome, sequence

pytestmark = pytest.mark.filterwarnings("ignore:no neuron of this")
LIFTABLE, OTHERS = [], []


def liftable(body):
    LIFTABLE.append(pytest.param(body, id=body.__name__))
    return body


def other(body):
    OTHERS.append(pytest.param(body, id=body.__name__))
    return body


@liftable
def state_changed_in_place(net, x):
    v, outputs = torch.zeros_like(x[0]), []
    for x_t in x:
        v *= 0.5
        v += net.fc(x_t)
        spikes = fire(v - 0.5)
        v[spikes > 0] = 0
        outputs.append(spikes)
    return torch.stack(outputs), v


@liftable
def buffer_changed_in_place(net, x):
    v = 0
    for x_t in x:
        spikes, v = lif(net.fc(x_t), v)
        net.bn.running_mean.mul_(0.5).add_(spikes.detach().mean(0))
    return v


@liftable
def delays(net, x):
    v = one = two = torch.zeros_like(x[0])
    outputs = []
    for t in range(len(x)):
        outputs.append(two)
        spikes, v = lif(net.fc(x[t]) + two, v)
        one, two = spikes, one
    return torch.stack(outputs), one, two


@liftable
def previous_input(net, x):
    v, total = 0, 0
    for t in range(1, len(x)):
        spikes, v = lif(net.fc(x[t] - x[t - 1]), v)
        total = total + spikes
    return total, t


@liftable
def late_change(net, x):
    v, outputs = 0, []
    for t, x_t in enumerate(x):
        spikes, v = lif(net.fc(x_t) if t < 4 else 2 * x_t, v)
        if t >= 3:
            outputs.append(spikes)
    return torch.stack(outputs, -1), v


@liftable
def one_odd_step(net, x):
    v, outputs = 0, []
    for t in range(len(x)):
        spikes, v = lif(net.fc(x[t]), v)
        if t == 3:
            v = v.detach()
        outputs.append(spikes)
    return sum(outputs) / len(outputs), outputs[-1]


@liftable
def early_end(net, x):
    v = 0
    for t in range(len(x)):
        _, v = lif(net.fc(x[t]), v)
        if t == 4:
            break
        v = v * 0.9
    return v


@liftable
def first_value_kept(net, x):
    v, first = 0, None
    for x_t in x:
        spikes, v = lif(net.fc(x_t), v)
        if first is None:
            first = v.clone()
        v = v + 0.1 * first
    return v, 2 * first, spikes


@liftable
def part_of_the_rows(net, x):
    v, out = 0, x.new_ones(len(x) + 2, BATCH, SIZE)
    for t in range(len(x) - 1):
        out[t + 1], v = lif(net.fc(x[t]), v)
    return out


@liftable
def stack_changed_later(net, x):
    v, trains, outputs = 0, [], []
    for x_t in x:
        spikes, v = lif(x_t, v)
        trains.append(spikes)
        outputs.append(net.fc(spikes).tanh())
    trains, outputs, again = torch.stack(trains), torch.stack(outputs), torch.stack(trains)
    return trains.mul_(2), outputs.add_(1), again


@liftable
def list_of_outputs(net, x):
    v, outputs = 0, []
    for x_t in x:
        spikes, v = lif(x_t, v)
        outputs.append(net.fc(spikes))
    return outputs, torch.cat(outputs, 1)


@liftable
def other_functions(net, x):
    v, best, outputs = 0, 0, []
    for x_t in x:
        gate, drive = net.fc(x_t).chunk(2, 1)
        spikes, v = lif(torch.cat([drive * gate.sigmoid(), x_t[:, :2]], 1), v)
        best = best + v.max(1).values
        outputs.append(F.layer_norm(v, (SIZE,)).t() @ spikes.cumsum(1))
    return torch.stack(outputs), best, v.argmax(1)


@liftable
def no_gradient_inside(net, x):
    v, trace = 0, 0
    for x_t in x:
        spikes, v = lif(net.fc(x_t) - trace, v)
        with torch.no_grad():
            trace = 0.5 * trace + spikes
    return v, trace


@liftable
def feedback_through_a_function(net, x):
    v = torch.zeros_like(x[0])
    for x_t in x:
        v = 0.5 * v + x_t * net.back(fire(v - 0.2))
    return v


@liftable
def our_own_neuron(net, x):
    return torch.stack([net.back(net.lif.forward_step(net.bn(net.fc(x_t)))) for x_t in x])


@liftable
def inner_steps(net, x):
    v, outputs = 0, []
    for x_t in x:
        current = net.fc(x_t)
        for _ in range(3):
            spikes, v = lif(current, v)
        outputs.append(spikes)
    return torch.stack(outputs)


@liftable
def two_passes(net, x):
    v = 0
    for _ in range(2):
        outputs = []
        for x_t in x:
            spikes, v = lif(net.fc(x_t), v)
            outputs.append(spikes)
        x = torch.stack(outputs) + x
    return x


@liftable
def newest_item(net, x):
    v, spikes = 0, []
    for t in range(x.shape[0]):
        v = 0.5 * v + net.fc(x[t])
        spikes.append(fire(v - 0.5))
        v = (1 - spikes[-1]) * v
    return torch.stack(spikes)


@liftable
def first_output_is_a_number(net, x):
    v, spikes = 0, torch.full_like(x[0], 0.25)
    for x_t in x:
        spikes, v = lif(x_t + net.back(spikes), v)
    return v


@liftable
def rounded_state(net, x):
    v = 0
    for x_t in x:
        v = (0.7 * v + net.fc(x_t).detach()).float().bfloat16().double()
    return v


@liftable
def weight_with_no_gradient(net, x):
    v = 0
    for x_t in x:
        v = 0.7 * v + net.fc(x_t) - (v > net.back.bias) * 0.5
    return v


@liftable
def first_item_changes(net, x):
    v, total = 0, torch.zeros_like(x[0])
    outputs = [total]
    for x_t in x:
        spikes, v = lif(net.fc(x_t), v)
        total += spikes
        outputs.append(v)
    return torch.stack(outputs)


@other
def reads_its_list_late(net, x):
    v, outputs = 0, []
    for t in range(len(x)):
        v = 0.5 * v + net.fc(x[t])
        if t >= 3:
            v = v + outputs[-1] / len(outputs)
        outputs.append(v.tanh())
    return torch.stack(outputs)


@other
def same_tensor_appended(net, x):
    v, outputs = torch.zeros_like(x[0]), []
    for x_t in x:
        v += net.fc(x_t)
        outputs.append(v)
    return torch.stack(outputs)


@other
def item_changed_by_the_next_step(net, x):
    v, outputs = torch.zeros_like(x[0]), []
    for x_t in x:
        v.sub_(0.1)
        v = v + net.fc(x_t)
        outputs.append(v)
    return torch.stack(outputs)


@other
def view_of_a_changing_state(net, x):
    v, total = torch.zeros_like(x[0]), 0
    row = v[0]
    for x_t in x:
        total = total + row
        v += net.fc(x_t)
    return total


@other
def input_changed_in_place(net, x):
    x, v = net.fc(x), 0
    for t in range(1, len(x)):
        x[t] += 0.5 * x[t - 1]
        v = 0.5 * v + x[t]
    return x, v


@other
def reads_its_own_list(net, x):
    outputs = [x[0]]
    for x_t in x:
        outputs.append(0.5 * outputs[-1] + net.fc(x_t) / len(outputs))
    return torch.stack(outputs)


@other
def backwards(net, x):
    v = 0
    for t in range(len(x)):
        v = 0.5 * v + net.fc(x[-t]) + x[len(x) - 1 - t]
    return v


@other
def swapping(net, x):
    a, b = x[0], x[1]
    for x_t in x:
        a, b = b, a
        x_t = net.fc(a) + x_t
    return a, b, x_t


@other
def two_items_a_step(net, x):
    v, outputs = 0, []
    for x_t in x:
        spikes, v = lif(net.fc(x_t), v)
        outputs += [spikes, v]
    return torch.stack(outputs)


@other
def closure_over_the_counter(net, x):
    v, readers = 0, []
    for t in range(len(x)):
        v = 0.5 * v + net.fc(x[t])
        readers.append(lambda t=t: x[t])
    return v + readers[2]()


@other
def own_iterator(net, x):
    v, gains = 0, iter([1.0, 1.0, 1.0, 2.0, 3.0, 1.0, 1.0, 5.0])
    for x_t in x:
        v = 0.5 * v + net.fc(x_t) * next(gains)
    return v


def full_net(body):
    return net(body, bn=nn.BatchNorm1d(SIZE), lif=snncore.LIF(v_threshold=0.3, stateful=True))


@pytest.mark.parametrize("body", LIFTABLE)
def test_a_liftable_loop(body, device):
    assert assert_loops_as_plain(full_net(body), device, (STEPS, STEPS + 2)).count(LIFTED)


@pytest.mark.parametrize("body", OTHERS)
def test_a_loop_whose_steps_cannot_be_skipped(body, device):
    assert_loops_as_plain(full_net(body), device)


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_short_sequence_after_a_long_one(steps, device):
    assert_loops_as_plain(full_net(delays), device, (STEPS, steps))


def test_a_thousand_steps_make_the_graph_of_six(device, monkeypatch):
    from snncore.compiler import backend

    sizes, lift = [], backend.lift_loops
    monkeypatch.setattr(
        backend,
        "lift_loops",
        lambda graph, why: (sizes.append(len(graph.graph.nodes)), lift(graph, why)),
    )
    for steps in (STEPS, 1000):
        with torch.no_grad():
            pair(full_net(state_changed_in_place), device)[0](sequence(device, steps))
    assert len(sizes) == 2
    assert sizes[0] == sizes[1]


def branch_on_a_tensor(net, x):
    v = 0
    for x_t in x:
        _, v = lif(net.fc(x_t), v)
        if v.sum() > 0:
            v = v * 0.5
    return v


def break_on_a_tensor(net, x):
    v = 0
    for x_t in x:
        spikes, v = lif(net.fc(x_t), v)
        if spikes.sum() > 3:
            break
    return v


def python_counter(net, x):
    v, net.count = 0, 0
    for x_t in x:
        net.count += 1
        _, v = lif(net.fc(x_t), v * 0 if net.count == 5 else v)
    return v, net.count


def changing_number(net, x):
    v = 0
    for t in range(len(x)):
        _, v = lif(net.fc(x[t]) / (t + 1), v)
    return v


def gradient_hook(net, x):
    v = 0
    for x_t in x:
        _, v = lif(net.fc(x_t), v)
        v.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return v


def norm_twice(net, x):
    v = 0
    for x_t in x:
        _, v = lif(net.bn(net.fc(net.bn(x_t))), v)
    return v


def list_of_voltages(net, x):
    v, voltages = 0, []
    for x_t in x:
        _, v = lif(net.fc(x_t), v)
        voltages.append(v)
    return voltages


@pytest.mark.parametrize(
    ("body", "cure"),
    [
        (branch_on_a_tensor, "Mend that break"),
        (break_on_a_tensor, "Mend that break"),
        (python_counter, "`count` changes in Python"),
        (changing_number, "Keep it in a tensor"),
        (gradient_hook, "hook"),
        (norm_twice, "its own BatchNorm"),
        (list_of_voltages, "torch.stack"),
    ],
)
@pytest.mark.thinned
def test_what_stays_a_loop_has_its_line_and_cure(body, cure, device):
    model = full_net(body)
    assert not assert_loops_as_plain(model, device).count(LIFTED)
    found = snncore.explain(model, sequence(device).requires_grad_())
    (row,) = (row for row in found.rows if row.kind == "loop")
    assert row.name == f"test_loops.py:{body.__code__.co_firstlineno + 2}"
    assert not row.is_fast
    assert cure in row.text


def test_a_hook_with_side_effects_sees_each_step(device):
    compiled, plain = pair(full_net(our_own_neuron), device)
    seen = {compiled: [], plain: []}
    for model, calls in seen.items():
        model.fc.register_forward_hook(lambda _, x, y, calls=calls: calls.append((len(calls), y)))
    assert_equal(outcome(compiled, sequence(device)), outcome(plain, sequence(device)))
    assert len(seen[compiled]) == STEPS
    assert_equal(seen[compiled], seen[plain])


def test_a_cycle_with_no_kernel_leaves_the_rest_lifted(device):
    def body(net, x):
        u = v = torch.zeros_like(x[0])
        for x_t in x:
            spikes, u = lif(net.fc(x_t), u)
            v = spikes + v.softmax(1)
        return v

    model = full_net(body)
    assert_loops_as_plain(model, device)
    rows = {row.kind: row for row in snncore.explain(model, sequence(device)).rows}
    assert rows["neuron"].is_fast
    assert not rows["loop"].is_fast
    assert f"softmax at test_loops.py:{body.__code__.co_firstlineno + 4}" in rows["loop"].text


def test_dropout_and_noise_are_new_at_each_step_and_call(device):
    def body(net, x):
        v, dropped, noises = 0, [], []
        for x_t in x:
            noises.append(torch.randn_like(x_t))
            dropped.append(F.dropout(net.fc.bias.expand(BATCH, SIZE) * 0 + 1, 0.25))
            _, v = lif(net.fc(x_t) * dropped[-1] + torch.rand(BATCH, SIZE, device=x.device), v)
        return torch.stack(dropped), torch.stack(noises), v

    model, x = pair(full_net(body), device)[0], sequence(device, 500)
    with logged() as log:
        (dropped, noises, _), (again, *_) = model(x), model(x)
    assert log.count(LIFTED) == log.graphs == 1
    assert (dropped == 0).double().mean().item() == pytest.approx(0.25, abs=0.03)
    assert noises.std(0).mean().item() == pytest.approx(1, abs=0.05)
    assert dropped.std(0).min() > 0.4
    assert not torch.equal(dropped, again)


def test_a_failed_attempt_leaves_no_trace(device):
    """The plain model draws the same numbers only if the attempt has drawn none."""

    def body(net, x):
        return norm_twice(net, F.dropout(x)), our_own_neuron(net, x[:1])

    (compiled, plain), found = pair(full_net(body), device, cuda_graphs=False), []
    for model in (compiled, plain):
        torch.manual_seed(0)
        found.append((outcome(model, sequence(device)), torch.rand(1, device=device)))
    assert_equal(*found)


def test_an_index_past_the_end_raises_as_in_the_plain_model(device):
    def body(net, x):
        v = 0
        for t in range(STEPS + 1):
            _, v = lif(x[t], v)
        return v

    with pytest.raises(Exception, match=r"out of (range|bounds)"):
        pair(full_net(body), device)[0](sequence(device))


def test_evaluation_after_training(device):
    compiled, plain = pair(full_net(our_own_neuron), device)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode(), logged() as log:
            assert_equal(compiled(sequence(device)), plain(sequence(device)))
        assert log.count(LIFTED)
        for model in (compiled, plain):
            snncore.reset(model.eval())


def test_the_reference_backend_keeps_the_loop_and_its_second_derivative(device):
    def penalty(model):
        x = sequence(device).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model.fc.weight)

    compiled, plain = pair(full_net(early_end), device, cuda_graphs=False)
    with pytest.raises(snncore.SnnError, match="reference"):
        penalty(compiled)
    with snncore.use_backend("reference"):
        assert_equal(penalty(compiled), penalty(plain))


def test_a_monitor_counts_what_it_does_in_the_plain_loop(device):
    compiled, plain = pair(full_net(our_own_neuron), device)
    found = []
    for model in (compiled, plain):
        with logged() as log, snncore.monitor(model) as monitor:
            model(sequence(device))
            sum(monitor.rates.values()).backward()
        found.append((str(monitor), model.fc.weight.grad, log.count(LIFTED)))
    assert found[0][0] == found[1][0]
    assert_equal(found[0][1], found[1][1])
    assert found[0][2]


def test_an_optimized_copy_is_lifted_too(device):
    plain, x = full_net(delays).to(device, torch.float64), sequence(device)
    optimized = copy.deepcopy(snncore.optimize(copy.deepcopy(plain), x))
    with logged() as log:
        assert_equal(outcome(optimized, x)["gradients"], outcome(plain, x)["gradients"])
    assert log.count(LIFTED)
