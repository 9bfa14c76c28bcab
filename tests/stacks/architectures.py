"""A small random model of any of transformers' causal architectures, and the comparison of two of them."""

import copy

import torch
import transformers
from llm.samples import TINY, random_ids
from stacks.families import disturb

# Each is given to the configs that have it. The same size has many names.
_SIZES = TINY | {"head_dim": 16, "pad_token_id": 0, "bos_token_id": 1, "is_decoder": True, "sliding_window": 8}
_SIZES |= dict.fromkeys(("ffn_dim", "n_inner", "decoder_ffn_dim", "ffn_hidden_size", "intermediate_size_mlp"), 96)
_SIZES |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4)
_SIZES |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 32)
_SIZES |= {"num_experts_per_tok": 2, "moe_k": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_SIZES |= {"decoder_layers": 2, "decoder_attention_heads": 4, "word_embed_proj_dim": 64, "rotary_dim": 8}
_SIZES |= {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8, "mamba_d_ssm": 128}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
_LATENT |= {"head_dim": 8, "num_key_value_heads": 4}
STEPS = 4


def small_config(model_type, **changes):
    default = transformers.AutoConfig.for_model(model_type)
    sizes = _SIZES | (_LATENT if hasattr(default, "kv_lora_rank") else {})
    names = {name: default.attribute_map.get(name, name) for name in sizes}
    own = {names[name]: size for name, size in sizes.items() if names[name] in vars(default)}
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(own | changes))


def small_model(model_type, **changes):
    torch.manual_seed(0)
    return disturb(transformers.AutoModelForCausalLM.from_config(small_config(model_type, **changes)).eval())


@torch.no_grad()
def logits_of(model, padding=3):
    """Gives those of a prompt's real tokens, and then those of some decode steps, in a batch with left padding."""
    ids = torch.tensor([random_ids(11), [0] * padding + random_ids(30)[19 + padding :]])
    mask = torch.arange(11) >= torch.tensor([[0], [padding]])
    forced = torch.tensor(random_ids(2 * STEPS)).view(STEPS, 2, 1)  # so that a near tie cannot part two models

    def force(so_far, scores):
        return torch.full_like(scores, -1e9).scatter(1, forced[so_far.shape[1] - 11], 0.0)

    options = {"do_sample": False, "num_beams": 1, "eos_token_id": None, "logits_processor": [force]}
    steps = model.generate(
        ids,
        attention_mask=mask.long(),
        max_new_tokens=STEPS,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.cat([model(ids, attention_mask=mask.long()).logits[mask], *steps.logits]).float().numpy()


@torch.no_grad()
def logits_of_one(model):
    """Gives those of one sequence's decode steps, for which the model finds the positions itself."""
    cache = model(torch.tensor([random_ids(5)])).cache
    return torch.cat([model(torch.tensor([[token]]), cache=cache).logits for token in random_ids(STEPS)]).numpy()
