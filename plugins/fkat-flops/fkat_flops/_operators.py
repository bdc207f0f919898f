"""The FLOPs of one operator call: two for each multiply-add of a matrix product, a convolution or attention."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import flop_registry

_MATMUL_LIKE = re.compile(
    r"mm(?![a-z])|matmul|(?<![a-z])(bi|tri)?linear(?![a-z]*\dd)|conv(?!ert)|attention|attn|einsum|dot(?![a-z])"
    r"|(?<![a-z])(mv|inner|gru)(?![a-z])|lstm|rnn|transformer|matrix_power|cdist"
)


def is_matmul_like(name: str) -> bool:
    return bool(_MATMUL_LIKE.search(name))


def flops_of(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int | None:
    """The call's FLOPs, or None without a formula. Ours come first, then torch's, to which users may have added."""
    packet = getattr(operator, "overloadpacket", operator)
    name = packet.__name__
    formula = _FORMULAS.get(name.rstrip("_"))
    if formula and operator.namespace in ("aten", "higher_order"):
        return int(formula(result, *args))
    if packet not in flop_registry:
        return None
    flops = int(flop_registry[packet](*args, **kwargs, out_val=result))
    # torch counts five products here, as the kernel makes the scores again. The model has four.
    return flops * 4 // 5 if name in _VARIABLE_LENGTH_BACKWARD else flops


def _product(_: Any, left: Tensor, right: Tensor, *rest: Any) -> int:
    columns = right.shape[-1] if right.dim() > 1 else 1
    return 2 * left.numel() * columns


def _added_product(result: Any, _: Tensor, left: Tensor, right: Tensor, *rest: Any) -> int:
    return _product(result, left, right)


def _grouped_product(result: Any, left: Tensor, right: Tensor, *rest: Any) -> int:
    """The FLOPs of a grouped product. The groups split one dimension among them, so together they are one product."""
    if left.dim() <= right.dim():
        return _product(result, left, right)
    return 2 * left.shape[1] * right.numel()


def _convolution_backward(
    _: Any,
    gradient: Tensor,
    given: Tensor,
    weight: Tensor,
    *rest: Any,
) -> int:
    """Each wanted gradient costs as much as the forward pass. torch's formula for the weight's forgets the groups."""
    is_transposed = rest[4]
    wanted_gradients = rest[7][:2]  # of the input and of the weight
    positions = given if is_transposed else gradient
    forward = 2 * positions.numel() * math.prod(weight.shape[1:])
    return forward * sum(wanted_gradients)


def _attention(_: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> int:
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    return 2 * scores * (query.shape[-1] + value.shape[-1])


def _attention_backward(result: Any, _: Tensor, *rest: Any) -> int:
    return 2 * _attention(result, *rest)


def _flex_attention_backward(*args: Any) -> int:
    return 2 * _attention(*args)


def _multi_head_attention(
    _: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    *rest: Any,
) -> int:
    flops = 0
    for queries, keys in zip(_lengths(query), _lengths(key), strict=True):
        projections = 4 * (queries + keys) * width**2
        attention = 4 * queries * keys * width
        flops += projections + attention
    return flops


def _encoder_layer(result: Any, source: Tensor, width: int, *rest: Any) -> int:
    attention = _multi_head_attention(result, source, source, source, width)
    feed_forward_weights: int = rest[12].numel() + rest[14].numel()
    return attention + 2 * sum(_lengths(source)) * feed_forward_weights


def _lengths(sequences: Tensor) -> list[int]:
    if sequences.is_nested:
        return [sizes[0] for sizes in sequences._nested_tensor_size().tolist()]  # kept on the host
    return [sequences.shape[1]] * sequences.shape[0]


def _recurrent(_: Any, given: Tensor, *weights: Any) -> int:
    """The FLOPs of recurrent layers. oneDNN passes a layer's two matrices, and cuDNN a list of all layers' weights."""
    matrices: Sequence[Tensor] = weights[:2]
    if not isinstance(weights[0], Tensor):
        matrices = [weight for weight in weights[0] if weight.dim() == 2]
    return 2 * given.shape[:-1].numel() * sum(matrix.numel() for matrix in matrices)


def _recurrent_backward(*args: Any) -> int:
    return 2 * _recurrent(*args)


_SDPA = (
    "flash_attention",
    "efficient_attention",
    "cudnn_attention",
    "fused_attention_overrideable",
)
_VARIABLE_LENGTH_BACKWARD = (
    "_flash_attention_backward",
    "_efficient_attention_backward",
    "_varlen_attn_backward",
)
# Each formula takes the operator's result, and then its arguments.
_FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_int_mm"), _product),
    **dict.fromkeys(("addmm", "addmv", "addbmm", "baddbmm", "_addmm_activation"), _added_product),
    **dict.fromkeys(("_grouped_mm", "_scaled_grouped_mm"), _grouped_product),
    **{f"_scaled_dot_product_{kernel}": _attention for kernel in _SDPA},
    **{f"_scaled_dot_product_{kernel}_backward": _attention_backward for kernel in _SDPA},
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "flex_attention": _attention,
    "flex_attention_backward": _flex_attention_backward,
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "convolution_backward": _convolution_backward,
    **dict.fromkeys(("mkldnn_rnn_layer", "_cudnn_rnn"), _recurrent),
    **dict.fromkeys(("mkldnn_rnn_layer_backward", "_cudnn_rnn_backward"), _recurrent_backward),
}
