"""Tiny random models of any type that Transformers has, saved by it, with their unusual settings switched on."""

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tests.conftest import WORDS
from tests.support.llamas import tokenizer_of

VOCABULARY = 421
# A setting is given only to a config that has it.
_SMALL = {
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "dim", "embedding_size", "emb_dim", "embed_dim"), 32),
    **dict.fromkeys(("word_embed_proj_dim", "lru_width", "attention_hidden_size", "input_embedding_size"), 32),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "hidden_dim", "dff", "decoder_ffn_dim", "ffn_hidden_size"), 48),
    **dict.fromkeys(("intermediate_size_mlp", "dense_intermediate_size", "shared_intermediate_size"), 48),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "expert_ffn_hidden_size"), 16),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "kv_lora_rank", "q_lora_rank"), 16),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk", "num_key_value_heads"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "num_dense_layers", "mamba_n_groups"), 1),
    **dict.fromkeys(("head_dim", "v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "kv_channels"), 8),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "state_size", "mamba_d_state"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "rotary_dim"), 4),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len", "context_length"), 128),
    **dict.fromkeys(("chunk_size", "mamba_chunk_size"), 16),
    **{"depth": 1, "out_hidden_size": 32, "image_size": 32, "mm_tokens_per_image": 4, "num_position_embeddings": 16},
    "vocab_size": VOCABULARY,
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
_UNUSUAL = {
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "local_attention", "window_size"), 8),
    **dict.fromkeys(("attention_bias", "mlp_bias", "use_qk_norm", "qk_layernorm", "use_sliding_window"), True),
    **dict.fromkeys(("output_router_logits", "norm_topk_prob", "scale_embedding"), True),
    **dict.fromkeys(("final_logit_softcapping", "logits_soft_cap", "embedding_multiplier", "logits_scaling"), 3.0),
    **dict.fromkeys(("router_aux_loss_coef", "residual_multiplier", "logit_scale", "clip_qkv"), 0.5),
    "max_window_layers": 1,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
_LATENT = {"num_key_value_heads": 4}
_LINEAR_FIRST = {"layer_types": ["linear_attention", "full_attention"]}
_OWN = {
    "bamba": _MAMBA | {"attn_layer_indices": [1], "z_loss_coefficient": 0.01},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "moshi": {"sliding_window": 128},  # Transformers applies its window only where it has a cache
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 5},
    "phi3": {"original_max_position_embeddings": 128, "partial_rotary_factor": 0.5},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "modernbert": {"cls_token_id": 2, "sep_token_id": 3, "global_attn_every_n_layers": 2, "classifier_pooling": "mean"},
    "xlm-roberta": {"pad_token_id": 1, "type_vocab_size": 1},
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"), _LINEAR_FIRST),
}


def _small(usual, more=()):
    stated = usual.to_dict()
    settings = {key: value for key, value in (_SMALL | _UNUSUAL).items() if key in stated}
    settings |= {key: 0.0 for key, value in stated.items() if "drop" in key and isinstance(value, float)}
    settings |= _LATENT if "kv_lora_rank" in stated else {}
    for name in usual.sub_configs:
        if part := getattr(usual, name, None):
            settings[name] = _small(part).to_dict()
    return type(usual)(**settings | _OWN.get(usual.model_type, {}) | dict(more))


def config_of(model_type, **more):
    return _small(transformers.CONFIG_MAPPING[model_type](), more)


def encoders_tokenizer(model_type):
    """WordPiece for most, and for XLM-R a Unigram model that marks spaces and has two separators."""
    letters = [chr(code) for code in range(33, 127)]
    if model_type == "xlm-roberta":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "\u2581", *(f"\u2581{word}" for word in WORDS), *letters, "<mask>"]
        return transformers.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    special["mask_token"] = "[MASK]"
    pieces = dict.fromkeys([*special.values(), *WORDS, *letters, *(f"##{letter}" for letter in letters)])
    own = tokenizers.Tokenizer(models.WordPiece({piece: id for id, piece in enumerate(pieces)}, unk_token="[UNK]"))
    own.normalizer, own.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    own.post_processor, own.decoder = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2)), decoders.WordPiece()
    names = ["input_ids", *["token_type_ids"] * (model_type == "bert"), "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=own, model_input_names=names, **special)


def build(model_type, is_encoder=False, **more):
    """Every bias and norm is random too. Return None for a model that these settings leave large."""
    kind = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
    config = config_of(model_type, **more)
    with torch.device("meta"):
        if kind.from_config(config).num_parameters() > 3_000_000:
            return None
    torch.manual_seed(0)
    model = kind.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def save(model_type, is_encoder=False, folder=None, dtype=torch.float32, **more):
    folder = folder or model_type
    build(model_type, is_encoder, **more).to(dtype).save_pretrained(folder)
    (encoders_tokenizer(model_type) if is_encoder else tokenizer_of("bytes with bos")).save_pretrained(folder)
    return folder
