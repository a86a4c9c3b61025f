#!/usr/bin/env bash
# bash scripts/finetune_blank.sh [MODEL_PRESET] config_tasks/seq_blank.sh [more flags]
# shellcheck source=scripts/finetune_seq2seq.sh
source "$(dirname "${BASH_SOURCE[0]}")/finetune_seq2seq.sh"
