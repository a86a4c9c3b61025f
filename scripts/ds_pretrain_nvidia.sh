#!/usr/bin/env bash
# bash scripts/ds_pretrain_nvidia.sh PRESET [more flags]
# On several nodes, run it on the first with HOSTFILE set.
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

read_configs "" "$@"
pretrain_flags
[[ ${FLAGS[*]} == *--deepspeed_config* ]] ||
  FLAGS+=(--deepspeed --deepspeed_config "${DS_CONFIG:-$ROOT/config_tasks/config_pretrain_zero2.json}")
with_deepspeed pretrain_gpt2.py
