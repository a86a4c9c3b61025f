#!/usr/bin/env bash
# bash scripts/finetune_seq2seq.sh [MODEL_PRESET] TASK_PRESET [more flags]
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

read_configs model_blocklm_large_generation.sh "$@"
seq2seq_flags
with_torchrun finetune_gpt2.py
