"""Gradients through frozen experts. The forward pass keeps nothing, so each expert is run again."""

import torch
from torch import Tensor

from gemcut.backend.torch.ops.experts.stack import Activation, Biases, Weights, by_expert


def gradients(
    weights: Weights, biases: Biases, x: Tensor, ids: Tensor, routing: Tensor, grad: Tensor
) -> list[Tensor]:
    """Of x, of the routing weights, and of each bias that there is."""
    (tokens, top_k), shares = ids.shape, routing.flatten().float()
    grad_parts = x.new_zeros(tokens * top_k, x.shape[1], dtype=torch.float32)
    grad_shares = torch.zeros_like(shares)
    grad_biases = Biases(*(None if bias is None else torch.zeros_like(bias) for bias in biases))
    for expert, places in by_expert(ids, len(weights.down)):
        rows, grad_y, share = x[places // top_k], grad[places // top_k], shares[places, None]
        gate = weights.gate.project(expert, rows, biases.gate).float() if weights.gate else None
        up = weights.up.project(expert, rows, biases.up).float()

        # y = share * (down(inner) + bias), so one product with down's transpose serves both gradients.
        grad_inner = weights.down.matmul(expert).transposed(grad_y).float()
        grad_share = (grad_inner * weights.activation(gate, up)).sum(1)
        if biases.down is not None:
            grad_share += (grad_y.float() * biases.down[expert]).sum(1)
        grad_shares[places] = grad_share

        grad_gate, grad_up = _through(weights.activation, gate, up, grad_inner * share)
        for stack, grad_out in ((weights.gate, grad_gate), (weights.up, grad_up)):
            if stack and grad_out is not None:
                grad_parts[places] += stack.matmul(expert).transposed(grad_out.to(x.dtype))
        for grad_bias, grad_out in zip(grad_biases, (grad_gate, grad_up, grad_y * share), strict=True):
            if grad_bias is not None and grad_out is not None:
                grad_bias[expert] = grad_out.sum(0)
    grad_x = grad_parts.unflatten(0, (tokens, top_k)).sum(1).to(x.dtype)
    present = [grad_bias for grad_bias in grad_biases if grad_bias is not None]
    return [grad_x, grad_shares.view(routing.shape).to(routing.dtype), *present]


def _through(
    activation: Activation, gate: Tensor | None, up: Tensor, grad: Tensor
) -> tuple[Tensor | None, Tensor]:
    """The gradients of the activation's two inputs. By hand, since autograd is off inside an operator."""
    limit = activation.limit
    if gate is None:
        return None, _slope(activation, up.clamp(max=limit), grad) * (up <= limit)
    clamped, factor = gate.clamp(max=limit), up.clamp(-limit, limit) + activation.offset
    grad_gate = _slope(activation, clamped, grad * factor) * (gate <= limit)
    return grad_gate, grad * activation(None, gate) * (up.abs() <= limit)


def _slope(activation: Activation, x: Tensor, grad: Tensor) -> Tensor:
    """`grad` times the derivative of the activation's function at x."""
    if activation.function == "silu":
        return torch.ops.aten.silu_backward(grad, activation.alpha * x)
    if activation.function == "relu2":
        return grad * 2 * x.relu()
    approximate = "tanh" if activation.function == "gelu_tanh" else "none"
    return torch.ops.aten.gelu_backward(grad, x, approximate=approximate)
