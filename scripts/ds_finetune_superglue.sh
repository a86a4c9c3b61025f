#!/usr/bin/env bash
# bash scripts/ds_finetune_superglue.sh [MODEL_PRESET] TASK_PRESET [more flags]
# The batch size and the optimizer settings come from the JSON file DS_CONFIG.
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

read_configs model_blocklm_10B.sh "$@"
superglue_flags
FLAGS+=(--deepspeed --deepspeed_config "${DS_CONFIG:-$ROOT/config_tasks/config_blocklm_10B.json}")
FLAGS+=(--pattern-id 0 --epochs "$XXLARGE_EPOCH")
keep_recorded_task
with_deepspeed finetune_gpt2.py
