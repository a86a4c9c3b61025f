#!/usr/bin/env bash
#SBATCH --job-name=mastercopy
#SBATCH --requeue
#SBATCH --signal=USR1@300
# sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 scripts/pretrain_slurm.sh PRESET [more flags]
# Slurm runs a copy of it, so submit it from the folder that holds scripts/, or name that in MASTERCOPY_ROOT.
# Slurm starts the ranks itself, so its signal five minutes before the time limit reaches each, and they save.
# shellcheck source=scripts/common.sh
source "${MASTERCOPY_ROOT:-${SLURM_SUBMIT_DIR:-$(dirname "${BASH_SOURCE[0]}")/..}}/scripts/common.sh"

read_configs "" "$@"
[[ -n $SLURM_JOB_ID ]] || fail "submit this script with sbatch."
pretrain_flags
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# shellcheck disable=SC2016 # each task expands its own variables
logged srun --kill-on-bad-exit bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec "$@"' \
  rank "$PYTHON" "$ROOT/pretrain_gpt2.py" "${FLAGS[@]}" "${EXTRA_FLAGS[@]}"
