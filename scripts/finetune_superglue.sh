#!/usr/bin/env bash
# bash scripts/finetune_superglue.sh [MODEL_PRESET] TASK_PRESET [more flags]
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

read_configs model_blocklm_base.sh "$@"
superglue_flags
add_batch_size $((N_GPU * NNODES))
FLAGS+=(--epochs "$EPOCH_SINGLE" --lr "$LR_SINGLE")
keep_recorded_task
with_torchrun finetune_gpt2.py
