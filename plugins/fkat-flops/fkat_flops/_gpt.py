"""The closed form for a GPT-style model, and its sizes as Hugging Face and Megatron name them."""

import difflib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

_RECOMPUTE = ("none", "selective", "full")
_REQUIRED = ("layers", "hidden", "heads", "vocab")
_MAX_CONFIG_BYTES = 16_000_000

# Ours, then Hugging Face's, then Megatron's.
_SPELLINGS = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "hidden": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "vocab": ("padded_vocab_size", "vocab_size"),
    "kv_heads": ("num_key_value_heads", "num_query_groups"),
    "head_size": ("head_dim", "kv_channels"),
    "ffn": ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"),
    "experts": ("num_local_experts", "n_routed_experts", "num_experts", "num_moe_experts"),
    "experts_per_token": ("num_experts_per_tok", "moe_router_topk"),
    "expert_ffn": ("moe_intermediate_size", "moe_ffn_hidden_size"),
    "shared_ffn": ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
    "sequence_length": ("seq_length",),
    "recompute": ("recompute_granularity",),
}


@attrs.frozen(kw_only=True)
class Gpt:
    """A size of 0 follows from the others, as in GPT-2."""

    layers: int
    hidden: int
    heads: int
    vocab: int
    kv_heads: int = 0
    head_size: int = 0
    ffn: int = 0
    gated: bool = False
    experts: int = 0
    experts_per_token: int = 1
    expert_ffn: int = 0
    shared_ffn: int = 0
    dense_layers: int = 0
    """Of a mixture of experts: the layers that have a plain MLP."""
    recompute: str = "none"
    sequence_length: int = 0
    """For batches whose tokens cannot be found."""

    def flops(self, tokens: float, token_pairs: float, training: bool) -> float:
        """`token_pairs` is the sum of the sequences' squared lengths. A causal mask is not taken off."""
        head_size = self.head_size or self.hidden // self.heads
        queries, keys = self.heads * head_size, (self.kv_heads or self.heads) * head_size
        matrices, ffn = 2 + self.gated, self.ffn or 4 * self.hidden
        sparse_layers = self.layers - self.dense_layers if self.experts else 0
        routed = matrices * (self.experts_per_token * (self.expert_ffn or ffn) + self.shared_ffn) + self.experts
        widths = self.layers * 2 * (queries + keys) + (self.layers - sparse_layers) * matrices * ffn
        attention = 4 * token_pairs * queries * self.layers
        blocks = 2 * tokens * self.hidden * (widths + sparse_layers * routed) + attention
        forward = blocks + 2 * tokens * self.hidden * self.vocab
        if not training:
            return forward
        return 3 * forward + {"none": 0, "selective": attention, "full": blocks}[self.recompute]


def checked_sizes(sizes: Mapping[str, Any]) -> dict[str, Any]:
    checked = {}
    for given, value in sizes.items():
        name = given.strip().lower().replace("-", "_")
        if name not in (names := list(attrs.fields_dict(Gpt))):
            ours = [own for own, theirs in _SPELLINGS.items() if name in theirs]
            nearest = (ours or difflib.get_close_matches(name, names, 1, 0))[0]
            raise ValueError(f'gpt has no size "{given}". Did you mean "{nearest}"?')
        if name == "recompute":
            value = str(value or "none").lower()
            if value not in _RECOMPUTE:
                raise ValueError(f"gpt's recompute is one of {', '.join(_RECOMPUTE)}")
        elif name == "gated":
            if value not in (True, False):
                raise ValueError("gpt's gated is true or false")
        elif type(value) is not int or value < (name in _REQUIRED):
            raise ValueError(f"gpt's {name} must be a positive whole number, not {value!r}")
        checked[name] = value
    return checked


def build(sizes: Mapping[str, Any]) -> Gpt:
    if missing := [name for name in _REQUIRED if name not in sizes]:
        raise ValueError(f"the formula lacks {', '.join(missing)}: give gpt or gpt_config")
    return Gpt(**checked_sizes(sizes))


def sizes_in_file(path: Path) -> dict[str, Any]:
    file = path / "config.json" if path.is_dir() else path
    try:
        with file.open("rb") as source:
            config = json.loads(source.read(_MAX_CONFIG_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"gpt_config cannot be read as JSON ({error})") from None
    if not isinstance(config, dict):
        raise ValueError("gpt_config must hold a JSON object")
    return sizes_in_config(config)


def sizes_in_model(model: Any) -> dict[str, Any]:
    """From the outermost module that has a transformer's config."""
    for module in model.modules() if hasattr(model, "modules") else ():
        config = getattr(module, "config", None) or getattr(module, "cfg", None)  # the latter is NeMo's
        if config is not None and "layers" in (sizes := sizes_in_config(config)):
            if type(vocab := getattr(module, "vocab_size", None)) is int:  # where Megatron keeps it
                sizes.setdefault("vocab", vocab)
            if getattr(module, "is_gradient_checkpointing", False):
                sizes["recompute"] = "full"
            return sizes
    return {}


def sizes_in_config(config: Any) -> dict[str, Any]:
    """From a Hugging Face config, Megatron's TransformerConfig or its arguments: an object or a mapping."""

    def get(name: str) -> Any:
        return config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)

    if get("text_config"):
        return sizes_in_config(get("text_config"))
    if get("is_encoder_decoder") or (get("kv_lora_rank") and get("multi_latent_attention") is not False):
        raise ValueError("gpt_config: the formula covers neither encoder-decoders nor latent attention")
    sizes = {}
    for ours, theirs in _SPELLINGS.items():
        if value := next(filter(None, map(get, theirs)), None):
            sizes[ours] = value
    activation = str(get("hidden_act") or get("hidden_activation") or "")
    signs_of_a_gate = [
        get("gated_linear_unit"),
        get("swiglu"),
        get("rms_norm_eps"),
        activation.endswith(("silu", "glu")),
    ]
    sizes["gated"] = any(signs_of_a_gate)
    if get("group_query_attention") is False:  # Megatron's arguments then leave num_query_groups at 1
        sizes.pop("kv_heads", None)
    if get("multi_query") and not get("new_decoder_architecture"):
        sizes["kv_heads"] = 1
    if get("n_shared_experts"):
        sizes["shared_ffn"] = get("n_shared_experts") * sizes.get("expert_ffn", 0)
    if "experts" in sizes and "layers" in sizes:
        pattern = get("moe_layer_freq") or 1
        sparse = sum(pattern) if isinstance(pattern, list) else -(-sizes["layers"] // pattern)
        sparse //= get("decoder_sparse_step") or 1
        leading = get("first_k_dense_replace") or len(get("mlp_only_layers") or ())
        sizes["dense_layers"] = sizes["layers"] - sparse + leading
    return sizes
