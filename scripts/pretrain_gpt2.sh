#!/usr/bin/env bash
# bash scripts/pretrain_gpt2.sh PRESET [more flags]
# On several nodes, run it on each with NNODES, NODE_RANK and MASTER_ADDR set.
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

read_configs "" "$@"
pretrain_flags
with_torchrun pretrain_gpt2.py
