"""What the families with recurrent layers share: the names of those layers' tensors, and some of their keys."""

import math
from collections.abc import Mapping

from wootz.llm.blocks.decay import Decay
from wootz.llm.blocks.mamba import Mamba
from wootz.llm.formats.settings import Settings
from wootz.llm.models.family import Name
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.sizes import Sizes

LINEAR, FULL = "linear_attention", "full_attention"
KINDS = {LINEAR: LINEAR, FULL: FULL, "mamba": LINEAR, "attention": FULL}  # with their older spellings
_KV_HEADS = "attention.head_count_kv"


def names(owner: str) -> dict[str, Name]:
    """Give the names in a Mamba block, which a folder puts under `owner`. A DeltaNet has most of them too."""
    pairs = {
        "mixer_in": ("in_proj.weight", "ssm_in.weight"),
        "mixer_out": ("out_proj.weight", "ssm_out.weight"),
        "mixer_norm": ("norm.weight", "ssm_norm.weight"),
        "conv": ("conv1d.weight", "ssm_conv1d.weight"),
        "conv_bias": ("conv1d.bias", "ssm_conv1d.bias"),
        "decay_rate": ("A_log", "ssm_a"),
        "step_bias": ("dt_bias", "ssm_dt.bias"),
        "skip": ("D", "ssm_d"),
    }
    return {role: Name(f"{owner}.{folder}", gguf) for role, (folder, gguf) in pairs.items()}


def layer_kinds(config: Settings, key: str, usual: list[str], meanings: Mapping[str, str] = KINDS) -> list[str]:
    """Read the kind of each layer, in one spelling."""
    kinds = config.get(key, list, usual)
    if len(kinds) != len(usual) or any(not isinstance(kind, str) or kind not in meanings for kind in kinds):
        config.needs(key, f"{' or '.join(map(repr, meanings))} for each of {len(usual)} layers", kinds)
    return [meanings[kind] for kind in kinds]


def refuse_step_limit(config: Settings, key: str = "time_step_limit") -> None:
    config.allow(key, [0, math.inf], [0, {"__float__": "Infinity"}])  # as transformers wrote it, and as it does now


def per_layer(metadata: Metadata, key: str) -> list[int]:
    """Read a size for each layer, which is 0 in those that lack the block. All others have to be equal."""
    values = [metadata.of_layer(layer).size(key, least=0) for layer in range(metadata.layers)]
    if len(set(values) - {0}) > 1:
        metadata.needs(key, "one size in all layers that have any", values)
    return values


def gguf_sizes(metadata: Metadata) -> tuple[Sizes, list[bool]]:
    """Read the sizes of a file that marks its attention layers by their KV heads, and which layers those are."""
    kv_heads, widths = per_layer(metadata, _KV_HEADS), per_layer(metadata, "feed_forward_length")
    uniform = metadata.overridden({_KV_HEADS: max(1, *kv_heads), "feed_forward_length": max(1, *widths)})
    return uniform.sizes(), [count > 0 for count in kv_heads]


def has_conv_bias(metadata: Metadata) -> bool:
    return any(name.endswith(("ssm_conv1d.bias", "shortconv.conv.bias")) for name in metadata.tensors)


def gguf_mamba(metadata: Metadata, sizes: Sizes) -> Mamba:
    return Mamba(
        sizes.width,
        metadata.size("ssm.inner_size"),
        Decay(metadata.size("ssm.time_step_rank"), is_logarithm=False),
        groups=metadata.size("ssm.group_count"),
        state_size=metadata.size("ssm.state_size"),
        taps=metadata.size("ssm.conv_kernel"),
        norm_eps=sizes.norm_eps,
        has_conv_bias=has_conv_bias(metadata),
    )
