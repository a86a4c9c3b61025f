#!/usr/bin/env bash
# bash scripts/ds_finetune_superglue_prompt.sh [MODEL_PRESET] TASK_PRESET [more flags]
# P-tuning: ds_finetune_superglue.sh with three trained vectors in the task preset's pattern.
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

read_configs model_blocklm_10B.sh "$@"
superglue_flags
FLAGS+=(--deepspeed --deepspeed_config "${DS_CONFIG:-$ROOT/config_tasks/config_blocklm_10B.json}")
FLAGS+=(--continuous-prompt --num-prompt-tokens 3 --epochs "$XXLARGE_EPOCH")
keep_recorded_task
with_deepspeed finetune_gpt2.py
