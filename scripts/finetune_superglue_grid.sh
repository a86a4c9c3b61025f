#!/usr/bin/env bash
# bash scripts/finetune_superglue_grid.sh [MODEL_PRESET] TASK_PRESET [flags of `mastercopy grid` or `finetune`]
# Each cell runs on N_GPU ranks. Run the same command again to continue an interrupted grid.
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

read_configs model_blocklm_roberta_1.25.sh "$@"
superglue_flags
add_batch_size "$N_GPU"
FLAGS+=(--epochs "$EPOCH_SINGLE" --ranks "$N_GPU")
logged "$PYTHON" -m mastercopy grid "${FLAGS[@]}" "${EXTRA_FLAGS[@]}"
