"""Small Transformers jobs, run by the stock Trainer or by ours."""

import os
from pathlib import Path

import torch
import transformers
from torch import nn

import mastercopy.hf
from mastercopy.live import zero
from mastercopy.runtime.device import has_gpu

ROWS = [{"input_ids": torch.arange(6) * (n + 1) % 49 + 1, "labels": n % 2} for n in range(24)]


def save_bert(folder="base"):
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=37,
        max_position_embeddings=8,
    )
    config.update({"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})
    model = transformers.BertForSequenceClassification(config)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def bert(folder="base"):
    return transformers.BertForSequenceClassification.from_pretrained(folder)


def lora():
    import peft

    return peft.get_peft_model(bert(), peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"]))


class TwoEncoders(nn.Module):
    def __init__(self, folder="t5"):
        super().__init__()
        self.left, self.right = (transformers.T5EncoderModel.from_pretrained(folder) for _ in range(2))
        self.right.requires_grad_(False)

    def forward(self, input_ids, labels):
        scores = (self.left(input_ids).last_hidden_state * self.right(input_ids).last_hidden_state).float().mean((1, 2))
        return {"loss": (scores - labels).square().mean()}

    def save_pretrained(self, folder):
        torch.save(self.state_dict(), Path(folder, "encoders.bin"))


def save_t5():
    config = transformers.T5Config(
        vocab_size=500, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=2, dropout_rate=0
    )
    transformers.T5EncoderModel(config).save_pretrained("t5")


def trainer_for(build, output, stage, precision, ours=True, fp32_modules=None, **arguments):
    ranks = int(os.environ["WORLD_SIZE"])
    os.environ["LOCAL_WORLD_SIZE"] = str(ranks)
    os.environ["USE_HUB_KERNELS"] = "NO"  # on a GPU, Transformers would download some
    config = None
    if stage is not None:
        zero.import_deepspeed()  # on a CPU the stock Trainer needs this too, to run fp16 without a compiler
        partitioning = {"stage": stage, "reduce_bucket_size": 10000, "stage3_param_persistence_threshold": 40}
        config = {
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_clipping": "auto",
            "zero_optimization": partitioning,
        }
        config |= {
            "fp16": {"enabled": "auto", "initial_scale_power": 6, "loss_scale_window": 2},
            "bf16": {"enabled": "auto"},
        }
    defaults = {
        "max_steps": 4,
        "save_steps": 2,
        "logging_steps": 1,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 12 // ranks,
    }
    args = transformers.TrainingArguments(
        output,
        deepspeed=config,
        fp16=precision == "fp16",
        bf16=precision == "bf16",
        disable_tqdm=True,
        average_tokens_across_devices=False,
        use_cpu=not has_gpu(),
        dataloader_pin_memory=False,
        **defaults | arguments,
    )
    torch.manual_seed(0)
    more = {"fp32_modules": fp32_modules} if fp32_modules else {}
    return (mastercopy.hf.Trainer if ours else transformers.Trainer)(
        build(), args, train_dataset=ROWS, eval_dataset=ROWS, **more
    )


def masters_of(trainer):
    """By DeepSpeed's own getter."""
    from deepspeed.utils import safe_get_full_fp32_param

    return {
        name: safe_get_full_fp32_param(p).cpu().clone()
        for name, p in trainer.model.named_parameters()
        if p.requires_grad
    }


def losses_of(trainer):
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]
