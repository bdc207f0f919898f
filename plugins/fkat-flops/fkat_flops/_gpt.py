"""The closed form for a GPT-style model, and its sizes as Hugging Face and Megatron name them."""

import difflib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

_RECOMPUTE = ("none", "selective", "full")
_REQUIRED = ("layers", "hidden", "heads", "vocab")
_MAX_CONFIG_BYTES = 16_000_000

# For each of our names, those of Hugging Face and then those of Megatron.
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
    """The sizes of a GPT-style model. A size of 0 follows from the others, as in GPT-2."""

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
    """In a mixture of experts, the layers that have a plain MLP."""
    recompute: str = "none"
    sequence_length: int = 0
    """Used for batches whose tokens cannot be found."""

    def flops(self, tokens: float, token_pairs: float, training: bool) -> float:
        """The FLOPs for so many tokens, with the backward pass if `training`. A causal mask is not taken off.

        `token_pairs` is the sum of the sequences' squared lengths.
        """
        head_size = self.head_size or self.hidden // self.heads
        query_width = self.heads * head_size
        key_width = (self.kv_heads or self.heads) * head_size
        projection_widths = self.layers * 2 * (query_width + key_width)
        attention = 4 * token_pairs * query_width * self.layers
        blocks = 2 * tokens * self.hidden * (projection_widths + self._mlp_widths()) + attention
        logits = 2 * tokens * self.hidden * self.vocab
        forward = blocks + logits
        if not training:
            return forward
        recomputed = {"none": 0, "selective": attention, "full": blocks}[self.recompute]
        return 3 * forward + recomputed

    def _mlp_widths(self) -> int:
        """The summed widths of the matrices that a token goes through in all MLPs and routers."""
        matrices = 3 if self.gated else 2
        ffn = self.ffn or 4 * self.hidden
        sparse_layers = self.layers - self.dense_layers if self.experts else 0
        dense_layers = self.layers - sparse_layers
        active_ffn = self.experts_per_token * (self.expert_ffn or ffn) + self.shared_ffn
        sparse_width = matrices * active_ffn + self.experts
        return dense_layers * matrices * ffn + sparse_layers * sparse_width


def checked_sizes(sizes: Mapping[str, Any]) -> dict[str, Any]:
    checked = {}
    for given, value in sizes.items():
        name = _checked_name(given)
        checked[name] = _checked_value(name, value)
    return checked


def build(sizes: Mapping[str, Any]) -> Gpt:
    missing = [name for name in _REQUIRED if name not in sizes]
    if missing:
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
    """The sizes from the outermost module that has a transformer's config."""
    if not hasattr(model, "modules"):
        return {}
    for module in model.modules():
        config = getattr(module, "config", None) or getattr(module, "cfg", None)  # the latter is NeMo's
        if config is None:
            continue
        sizes = sizes_in_config(config)
        if "layers" not in sizes:
            continue
        vocab = getattr(module, "vocab_size", None)  # where Megatron keeps it
        if type(vocab) is int:
            sizes.setdefault("vocab", vocab)
        if getattr(module, "is_gradient_checkpointing", False):
            sizes["recompute"] = "full"
        return sizes
    return {}


def sizes_in_config(config: Any) -> dict[str, Any]:
    """The sizes in a Hugging Face config, or Megatron's TransformerConfig or arguments: an object or a mapping."""

    def get(name: str) -> Any:
        return config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)

    if get("text_config"):
        return sizes_in_config(get("text_config"))
    has_latent_attention = get("kv_lora_rank") and get("multi_latent_attention") is not False
    if get("is_encoder_decoder") or has_latent_attention:
        raise ValueError("gpt_config: the formula covers neither encoder-decoders nor latent attention")

    sizes = {}
    for ours, spellings in _SPELLINGS.items():
        for spelling in spellings:
            value = get(spelling)
            if value:
                sizes[ours] = value
                break
    sizes["gated"] = _is_gated(get)
    if get("group_query_attention") is False:  # Megatron's arguments then leave num_query_groups at 1
        sizes.pop("kv_heads", None)
    if get("multi_query") and not get("new_decoder_architecture"):
        sizes["kv_heads"] = 1
    if get("n_shared_experts"):
        sizes["shared_ffn"] = get("n_shared_experts") * sizes.get("expert_ffn", 0)
    if "experts" in sizes and "layers" in sizes:
        sizes["dense_layers"] = _dense_layers(get, sizes["layers"])
    return sizes


def _is_gated(get: Callable[[str], Any]) -> bool:
    activation = str(get("hidden_act") or get("hidden_activation") or "")
    signs_of_a_gate = [
        get("gated_linear_unit"),
        get("swiglu"),
        get("rms_norm_eps"),
        activation.endswith(("silu", "glu")),
    ]
    return any(signs_of_a_gate)


def _dense_layers(get: Callable[[str], Any], layers: int) -> int:
    pattern = get("moe_layer_freq") or 1  # a flag for each layer, or a period
    sparse: int = sum(pattern) if isinstance(pattern, list) else -(-layers // pattern)  # rounded up
    sparse //= get("decoder_sparse_step") or 1
    leading: int = get("first_k_dense_replace") or len(get("mlp_only_layers") or ())
    return layers - sparse + leading


def _checked_name(given: str) -> str:
    name = given.strip().lower().replace("-", "_")
    names = list(attrs.fields_dict(Gpt))
    if name in names:
        return name
    synonyms = [ours for ours, spellings in _SPELLINGS.items() if name in spellings]
    suggestions = synonyms or difflib.get_close_matches(name, names, n=1, cutoff=0)
    raise ValueError(f'gpt has no size "{given}". Did you mean "{suggestions[0]}"?')


def _checked_value(name: str, value: Any) -> Any:
    if name == "recompute":
        value = str(value or "none").lower()
        if value not in _RECOMPUTE:
            raise ValueError(f"gpt's recompute is one of {', '.join(_RECOMPUTE)}")
    elif name == "gated":
        if value not in (True, False):
            raise ValueError("gpt's gated is true or false")
    else:
        minimum = 1 if name in _REQUIRED else 0
        if type(value) is not int or value < minimum:
            raise ValueError(f"gpt's {name} must be a positive whole number, not {value!r}")
    return value
