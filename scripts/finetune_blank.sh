#!/usr/bin/env bash
# bash scripts/finetune_blank.sh [MODEL_FILE] config_tasks/seq_blank.sh [more flags]
exec bash "$(dirname "${BASH_SOURCE[0]}")/finetune_seq2seq.sh" "$@"
