"""A tiny instance of each language model in transformers, from its default config."""

import contextlib
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

CLASSES = 131
KINDS = {
    "causal": (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM),
    "masked": (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, transformers.AutoModelForMaskedLM),
    "seq2seq": (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForSeq2SeqLM),
}
ALL = [f"{kind}-{name}" for kind, (names, _) in KINDS.items() for name in names]
_MOST_PARAMETERS = 60e6

# By the end of a setting's name. The first match counts.
_DEPTHS = {
    ("attention_hidden_size",): 128,
    ("vocab_size", "vocab_size_per_layer_input"): CLASSES,
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "coder_layers", "num_blocks", "depth"): 2,
    ("num_experts", "local_experts", "routed_experts"): 4,
    ("per_tok", "top_k", "moe_topk", "moe_k", "per_token"): 2,
    ("n_group", "num_group", "topk_group", "first_k_dense_replace"): 1,
    ("num_kv_shared_layers", "nextn_predict_layers"): 0,
    ("intermediate_size", "ffn_dim", "d_ff", "d_inner", "n_inner", "dff", "ffn_hidden_size", "_size_mlp"): 32,
}
_WIDTHS = {
    ("hidden_size", "d_model", "n_embd", "emb_dim", "embed_dim", "embedding_size", "embedding_dim", "_proj_dim"): 64,
    ("attention_heads", "n_head", "n_heads", "num_heads", "key_value_heads", "kv_heads"): 4,
    ("rope_head_dim", "nope_head_dim", "rotary_dim"): 8,
    ("head_dim", "d_kv", "d_head", "lora_rank", "state_size", "d_state", "kv_channels"): 16,
    ("chunk_size",): 4,
}
# What a default config leaves open, and settings that must fit the sizes above.
_OPEN = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "vocab_size", "n_shared_experts")
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0}  # Reformer seeds it afresh
_SETTINGS = {
    "bamba": _MAMBA,
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "deepseek_v3": {"head_dim": 8},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128, "mamba_chunk_size": 4, "mamba_d_state": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "attention_layers": ["global", "local"]},
    "granitemoehybrid": _MAMBA,
    "kolibri1_1": {"index_layers": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "perceiver": {"d_latents": 64, "num_self_attends_per_block": 1, "max_position_embeddings": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"], "local_attn_chunk_length": 4} | _NO_DROPOUT,
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["hybrid"] * 3, "attention_head_dim": 32},
    "zamba2": {"attention_head_dim": 32, "n_mamba_heads": 8, "mamba_headdim": 16},
}


def _shrunk(settings, tables):
    result = {}
    for name, value in settings.items():
        size = next((size for table in tables for ends, size in table.items() if name.endswith(ends)), None)
        if name == "per_layer_config":
            continue
        if isinstance(value, dict) and (name.endswith("config") or "model_type" in value):
            value = _shrunk(value, tables)
        elif value is None and name in _OPEN and _WIDTHS in tables:
            value = size or 1
        elif type(value) is int and size is not None:
            value = size if "vocab" in name else min(value, size)
        elif type(value) is int and name.endswith(("token_id", "token_index")) and value >= CLASSES:
            value = CLASSES - 1 - value % 7
        elif name == "decoder_start_token_id" and value is None:
            value = 0
        result[name] = value
    depth = settings.get("num_hidden_layers")
    for name, value in settings.items():
        if type(value) is list and len(value) == depth and depth != result["num_hidden_layers"]:
            result[name] = [value[0], next((each for each in value if each != value[0]), value[0])]
    return result


def _configs(name):
    """From the smallest, which some architectures refuse."""
    kind = transformers.CONFIG_MAPPING[name]
    default = kind().to_dict()
    without_heads = dict(list(_WIDTHS.items())[:1])
    for tables in ((_DEPTHS, _WIDTHS), (_DEPTHS, without_heads), (_DEPTHS,)):
        for extra in ({}, {"pad_token_id": 0, "decoder_start_token_id": 0, "use_cache": False}, {"is_decoder": True}):
            with contextlib.suppress(Exception):
                yield kind.from_dict(_shrunk(default, tables) | _SETTINGS.get(name, {}) | extra)


def batch(rows=2, length=8):
    tokens = torch.randint(4, CLASSES - 8, (rows, length))
    return {"input_ids": tokens, "labels": tokens.roll(1).index_fill(1, torch.tensor([length - 1]), -100)}


def build(case):
    """Returns None if no tiny instance trains in eager."""
    kind, name = case.split("-", 1)
    auto = KINDS[kind][1]
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for config in _configs(name):
            with contextlib.suppress(Exception):
                with torch.device("meta"):
                    is_tiny = auto.from_config(config).num_parameters() < _MOST_PARAMETERS
                if is_tiny:
                    model = auto.from_config(config, dtype=torch.float32).train()
                    (loss := model(**batch()).loss).backward()
                    model.zero_grad()
                    if loss.isfinite():
                        return model
    return None
