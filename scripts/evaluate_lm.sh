#!/usr/bin/env bash
# bash scripts/evaluate_lm.sh [MODEL_PRESET] TASK_PRESET [more flags]
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

read_configs model_blocklm_large_generation.sh "$@"
start_finetune_flags
FLAGS+=(--valid-data "$DATA_PATH" --epochs 0)
add_flags "$MODEL_ARGS" "$EVALUATE_ARGS"
with_torchrun finetune_gpt2.py
