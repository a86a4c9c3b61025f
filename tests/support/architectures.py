"""Tiny Transformers models of each kind, with sizes that divide unevenly, and rows to train them on."""

import torch
import transformers as tf

TEXT = {"vocab_size": 52, "hidden_size": 16, "intermediate_size": 26, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGE_TOKEN = 51


def _llava():
    vision = tf.CLIPVisionConfig(
        hidden_size=8, intermediate_size=9, num_hidden_layers=1, num_attention_heads=2, image_size=4, patch_size=4
    )
    return tf.LlavaConfig(
        vision_config=vision, text_config=tf.LlamaConfig(**TEXT), image_token_index=IMAGE_TOKEN, vision_feature_layer=-1
    )


def _mixtral():
    # Its grouped products take no uneven sizes.
    return tf.MixtralConfig(**TEXT | {"intermediate_size": 24}, num_key_value_heads=2, num_local_experts=2)


def _t5():
    sizes = {"vocab_size": 52, "d_model": 16, "d_kv": 8, "d_ff": 27, "num_layers": 1, "num_heads": 2}
    return tf.T5Config(**sizes, decoder_start_token_id=0)


_BASES = {
    "llama": ("LlamaForCausalLM", lambda: tf.LlamaConfig(**TEXT, attention_bias=True)),
    "neox": ("GPTNeoXForCausalLM", lambda: tf.GPTNeoXConfig(**TEXT)),
    "gpt2": ("GPT2LMHeadModel", lambda: tf.GPT2Config(vocab_size=53, n_embd=14, n_layer=1, n_head=2, n_positions=16)),
    "mixtral": ("MixtralForCausalLM", _mixtral),
    "llava": ("LlavaForConditionalGeneration", _llava),
    "t5": ("T5ForConditionalGeneration", _t5),
}
_ADAPTERS = {
    "lora": ("LoraConfig", {"r": 3, "init_lora_weights": False}),
    "lora+head": ("LoraConfig", {"r": 3, "modules_to_save": ["lm_head"], "lora_dropout": 0.1}),
    "ia3": ("IA3Config", {}),
    "prompt": ("PromptTuningConfig", {"num_virtual_tokens": 3}),
}
NAMES = [*_BASES, *_ADAPTERS]


def is_adapter(name):
    return name in _ADAPTERS


def _base(name):
    class_name, config = _BASES["llama" if is_adapter(name) else name]
    return getattr(tf, class_name), config


def save_base(name, folder="base"):
    """No value fits in half precision."""
    kind, config = _base(name)
    model = kind(config())
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder)


def build(name, folder="base", **loading):
    model = _base(name)[0].from_pretrained(folder, **loading)
    if name == "llava":
        model.model.vision_tower.requires_grad_(False)
    if not is_adapter(name):
        return model
    import peft

    config, settings = _ADAPTERS[name]
    return peft.get_peft_model(model, getattr(peft, config)(task_type="CAUSAL_LM", **settings))


def load_trained(name, folder):
    """With Transformers and PEFT alone."""
    if not is_adapter(name):
        return build(name, folder)
    import peft

    return peft.PeftModel.from_pretrained(build("llama"), folder)


def rows(name):
    found = []
    for number in range(48):
        tokens = torch.arange(1, 9) * (number + 1) % 47 + 2
        row = {"input_ids": tokens, "labels": tokens}
        if name == "llava":
            row["input_ids"] = torch.cat([torch.tensor([IMAGE_TOKEN]), tokens[1:]])
            row["pixel_values"] = torch.linspace(-1, number / 48, 48).view(3, 4, 4)
        found.append(row)
    return found
