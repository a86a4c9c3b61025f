#!/usr/bin/env bash
# bash scripts/generate_block.sh [MODEL_PRESET] [more flags]
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

read_configs "" "$@"
FLAGS=(--fp16 --out-seq-length 512 --temperature 0.9 --top-k 40 --model-parallel-size "$MP_SIZE")
add_flags "$MODEL_ARGS"
launcher=()
((MP_SIZE == 1)) ||
  launcher=(-m torch.distributed.run --nproc_per_node "$MP_SIZE" --master_addr "$MASTER_ADDR" --master_port "$(port)")
exec "$PYTHON" "${launcher[@]}" "$ROOT/generate_samples.py" "${FLAGS[@]}" "${EXTRA_FLAGS[@]}"
