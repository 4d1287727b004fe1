"""Recurrent layers as eager PyTorch runs them.

Its traced form leaves out the dropout between layers, and gives an LSTM's state an axis too many.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

RECURRENT_CALLS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def layer_by_layer(
    call: Callable[..., tuple[Tensor, ...]],
    x: Tensor,
    state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    directions, each_layer = 1 + bidirectional, len(weights) // layers
    states = [state] if isinstance(state, Tensor) else state
    finals = []
    for layer in range(layers):
        if layer > 0 and train and dropout > 0:
            x = torch.dropout(x, dropout, train)
        firsts = [each.narrow(0, layer * directions, directions) for each in states]
        own = weights[layer * each_layer : (layer + 1) * each_layer]
        given = firsts[0] if isinstance(state, Tensor) else firsts
        x, *lasts = call(x, given, own, has_biases, 1, 0.0, train, bidirectional, batch_first)
        finals.append(
            [last.reshape(first.shape) for first, last in zip(firsts, lasts, strict=True)]
        )
    return x, *(torch.cat(each) for each in zip(*finals, strict=True))
