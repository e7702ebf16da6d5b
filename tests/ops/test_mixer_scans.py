"""Each mixer's scan, and its gradients, against its recurrence written a token at a time."""

import pytest
import torch
import torch.nn.functional as F

from layersim.measure.op.gradients import as_leaves, differentiable
from layersim.ops import OPS
from layersim.spec.calls import Shape
from tests.ops.compare import relative_error, sampler
from tests.ops.mixer_cases import DELTA, DPLR, SSD

LENGTHS = (1, 70, 32)


def shared(x):
    return x.repeat_interleave(2, dim=0)


def unit(x):
    return shared(F.normalize(x, dim=-1))


def read(state, key):
    return torch.einsum("hvk,hk->hv", state, key)


def outer(value, key):
    return torch.einsum("hv,hk->hvk", value, key)


def gdn_step(state, t, q, k, v, log_decay, beta):
    state = state * log_decay[t].exp()[:, None, None]
    state = state + outer(beta[t][:, None] * (v[t] - read(state, unit(k[t]))), unit(k[t]))
    return state, read(state, unit(q[t])) / 8**0.5


def kda_step(state, t, q, k, v, a, b, a_log, dt_bias):
    state = state * torch.exp(-a_log.exp()[:, None] * F.softplus(a[t] + dt_bias.view(4, 8)))[:, None]
    state = state + outer(b[t].sigmoid()[:, None] * (v[t] - read(state, unit(k[t]))), unit(k[t]))
    return state, read(state, unit(q[t])) / 8**0.5


def comba_step(state, t, q, k, v, p, log_decay, beta):
    correction = beta[t][:, None] * (v[t] - read(state, unit(p[t])))
    state = state * log_decay[t].exp()[:, None, None] + outer(correction, unit(k[t]))
    return state, read(state, unit(q[t])) / 8**0.5


def dplr_step(state, t, q, k, v, a, b, log_decay):
    state = state * log_decay[t].exp()[:, None] + outer(read(state, a[t]), b[t]) + outer(v[t], k[t])
    return state, read(state, q[t])


def ssd_step(state, t, x, b, c, dt, a_log, dt_bias, skip):
    step = F.softplus(dt[t] + dt_bias)
    state = state * torch.exp(-a_log.exp() * step)[:, None, None] + outer(step[:, None] * x[t], shared(b[t]))
    return state, read(state, shared(c[t])) + skip[:, None] * x[t]


# The sizes, the recurrence, and the argument that sets the decay with a value that makes it strong.
SCANS = {
    "gdn": (DELTA | {"l2_norm": True}, gdn_step, 3, lambda log_decay: 40 * log_decay),
    "kda": (DELTA, kda_step, 5, lambda a_log: a_log + 3.5),
    "comba": (DELTA, comba_step, 4, lambda log_decay: 40 * log_decay),
    "dplr": (DPLR | {"bounded": False}, dplr_step, 5, lambda log_decay: 10 * log_decay),
    "ssd": (SSD, ssd_step, 4, lambda a_log: a_log + 4),
}


def sample(name):
    return list(OPS[name].sample(Shape.of(sum(LENGTHS), LENGTHS, **SCANS[name][0]), sampler()))


def token_by_token(name, args):
    *inputs, states = (arg for arg in args if torch.is_tensor(arg))
    outs, finals = [], []
    for state, length in zip(states, LENGTHS, strict=True):
        for _ in range(length):
            state, out = SCANS[name][1](state, len(outs), *inputs)
            outs.append(out)
        finals.append(state)
    return torch.stack(outs), torch.stack(finals)


@pytest.mark.parametrize("strong", [False, True], ids=["usual", "strong decay"])
@pytest.mark.parametrize("name", SCANS)
def test_results_and_gradients_equal_the_recurrence(name, strong):
    op, args, (*_, position, strengthen) = OPS[name], sample(name), SCANS[name]
    if strong:
        args[position] = strengthen(args[position])
    positions = differentiable(op, args)
    args = as_leaves(args, positions)
    ours, expected = op.reference(*args), token_by_token(name, args)
    for found, right in zip(ours, expected, strict=True):
        assert relative_error(found, right) < 1e-4
    incoming = [sampler().normal(*result.shape) for result in ours]
    gradients = (torch.autograd.grad(results, [args[at] for at in positions], incoming) for results in (ours, expected))
    for at, found, right in zip(positions, *gradients, strict=True):
        assert (found - right).norm() < 1e-3 * right.norm(), at


@pytest.mark.parametrize("name", SCANS)
def test_a_sequence_ignores_the_one_before_it(name):
    op, args, others = OPS[name], sample(name), sample(name)
    for arg in others[:3]:
        arg[1:71] *= -3
    (out, states), (other_out, other_states) = op.reference(*args), op.reference(*others)
    assert not torch.allclose(states[1], other_states[1])
    assert torch.equal(out[71:], other_out[71:])
    assert torch.equal(states[2], other_states[2])
