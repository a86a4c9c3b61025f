#!/usr/bin/env bash
#SBATCH --job-name=mastercopy
#SBATCH --requeue
#SBATCH --signal=USR1@300
# From the repository's root:
#   sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 scripts/pretrain_slurm.sh CONFIG_FILE [more flags]
# Slurm starts the ranks itself, so its signal five minutes before the time limit reaches each, and they save.
# shellcheck source=scripts/common.sh
source "${SLURM_SUBMIT_DIR:?Submit this script with sbatch}/scripts/common.sh"

read_configs "" "$@"
pretrain_flags
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# shellcheck disable=SC2016 # each task expands its own variables
logged srun --kill-on-bad-exit bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec "$@"' \
  rank "$PYTHON" "$ROOT/pretrain_gpt2.py" "${FLAGS[@]}" "${EXTRA_FLAGS[@]}"
