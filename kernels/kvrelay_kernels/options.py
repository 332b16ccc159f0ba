"""How a model's ops differ from Llama's. Each default is Llama's own, or Mixtral's."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Activation(NamedTuple):
    """It gives `gate * sigmoid(gate * (slope + cubic * gate**2)) * (up + shift)`.

    First `gate` is held below `limit`, and `up` within plus and minus that.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0


SILU = Activation()
# This is GELU's approximation by tanh, since (1 + tanh(x)) / 2 is sigmoid(2x).
GELU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionOptions:
    scale: float | None = None  # of the scores, in place of 1 / sqrt(head_dim)
    # Float32 `[heads]`. Each is one more score in its head's softmax, and has no value.
    sinks: Tensor | None = None
    # This is for a pool that holds keys alone. A value is then so many of its key's last elements.
    value_dim: int | None = None
    hides_first_key: bool = False  # from every token but the first itself


@dataclass(frozen=True, kw_only=True, eq=False)
class ExpertOptions:
    activation: Activation = SILU
    # Float32 `[experts]`. With it, an expert's share is the sigmoid of its logit, and experts are
    # chosen by that plus this.
    choice_bias: Tensor | None = None
    # Experts then form equal groups, and are chosen from those whose best two sum highest.
    groups: int = 1
    top_groups: int = 1
    scales: Tensor | None = None  # float32 `[experts]`, which multiply the shares last
    gate_up_bias: Tensor | None = None  # `[experts, outputs]`
    down_bias: Tensor | None = None


USUAL_ATTENTION, USUAL_EXPERTS = AttentionOptions(), ExpertOptions()
