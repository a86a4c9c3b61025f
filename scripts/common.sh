# shellcheck shell=bash
# Shared by the scripts beside it. docs/scripts.md lists the variables that they read.
set -eo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [[ -z $PYTHON && -z $VIRTUAL_ENV && -x $ROOT/.venv/bin/python ]]; then
  PYTHON=$ROOT/.venv/bin/python
fi
: "${PYTHON:=python}" "${DATA_ROOT:=data}" "${CHECKPOINT_PATH:=checkpoints}" "${SAVE_PATH:=checkpoints}"
: "${N_GPU:=1}" "${MP_SIZE:=1}" "${NNODES:=1}" "${NODE_RANK:=0}" "${MASTER_ADDR:=127.0.0.1}"

fail() {
  echo "error: ${*//[[:cntrl:]]/?}" >&2
  exit 1
}

[[ $N_GPU$MP_SIZE$NNODES != *[!0-9]* ]] || fail "N_GPU, MP_SIZE and NNODES must be whole numbers."

# Sources the configuration files at the front of the arguments, and leaves the rest in EXTRA_FLAGS.
# A task file that comes alone is preceded by the model file $1.
read_configs() {
  local default_model=$1 files=() file
  shift
  while [[ $# -gt 0 && $1 != -* ]]; do
    files+=("$1")
    shift
  done
  [[ ${#files[@]} -gt 0 ]] || fail "usage: bash $0 ${default_model:+[MODEL_FILE] }CONFIG_FILE [more flags]"
  if [[ ${#files[@]} -eq 1 && -n $default_model ]]; then
    files=("${MODEL_CONFIG:-$ROOT/config_tasks/$default_model}" "${files[@]}")
  fi
  for file in "${files[@]}"; do
    [[ -f $file ]] || fail "$file does not exist."
    # shellcheck source=/dev/null
    source "$file"
  done
  EXTRA_FLAGS=("$@")
}

# Appends to FLAGS the words of strings such as MODEL_ARGS, in which a path with spaces is quoted.
add_flags() {
  local words
  for words in "$@"; do
    eval "FLAGS+=($words)"
  done
}

# BATCH_SIZE is the total over the $1 ranks. It becomes --global-batch-size, unless other flags decide the batch.
add_batch_size() {
  [[ " ${EXTRA_FLAGS[*]} " != *" --batch-size"[\ =]* ]] || return 0
  ((MP_SIZE > 0 && $1 > 0 && $1 % MP_SIZE == 0)) || fail "MP_SIZE=$MP_SIZE does not divide the $1 rank(s). Change it or N_GPU."
  local copies=$(($1 / MP_SIZE))
  local others="${EXTRA_FLAGS[*]} $MODEL_ARGS $TRAIN_ARGS $COMMON_ARGS $TASK_ARGS"
  FLAGS+=(--batch-size $(((BATCH_SIZE + copies - 1) / copies)))
  if [[ $others == *--global-batch-size* ]]; then
    return 0
  elif [[ ! $others =~ --(batch-size|gradient-accumulation-steps|deepspeed.config) ]]; then
    FLAGS+=(--global-batch-size "$BATCH_SIZE")
  elif ((BATCH_SIZE % copies)); then
    fail "BATCH_SIZE=$BATCH_SIZE does not divide over $copies data-parallel ranks. Change N_GPU, or add --global-batch-size."
  fi
}

# The flags that all finetuning scripts share.
start_finetune_flags() {
  [[ -n $TASK_NAME ]] || fail "no TASK_NAME is set. Give a task file, after the model file if there is one."
  FLAGS=(--finetune --experiment-name "$EXPERIMENT_NAME" --task "$TASK_NAME" --save "$SAVE_PATH" --fp16 --overwrite)
  FLAGS+=(--model-parallel-size "$MP_SIZE")
}

superglue_flags() {
  start_finetune_flags
  FLAGS+=(--data-dir "$DATA_PATH" --seq-length "$MAX_SEQ_LEN" --checkpoint-activations --eval-batch-size 16 --save-epoch 100000)
  [[ $MODEL_ARGS == *--pretrained-bert* ]] || FLAGS+=(--cloze-eval)
  add_flags "$MODEL_ARGS" "$TRAIN_ARGS" "$COMMON_ARGS"
}

seq2seq_flags() {
  start_finetune_flags
  FLAGS+=(--data-dir "$DATA_PATH" --checkpoint-activations)
  [[ -z $EPOCH_SINGLE ]] || FLAGS+=(--epochs "$EPOCH_SINGLE")
  [[ -z $LR_SINGLE ]] || FLAGS+=(--lr "$LR_SINGLE")
  [[ -z $BATCH_SIZE ]] || add_batch_size $((N_GPU * NNODES))
  add_flags "$MODEL_ARGS" "$TRAIN_ARGS" "$COMMON_ARGS" "$TASK_ARGS"
}

# Replaces the script by a command, so that a signal to the script reaches it.
# Its output is copied to logs/<experiment name>.txt, by a tee that outlives the signal to show the last save.
logged() {
  local log=logs/${EXPERIMENT_NAME//\//_}.txt
  mkdir -p logs
  : >>"$log"
  exec "$@" > >(trap '' INT TERM USR1 && exec tee -a "$log") 2>&1
}

port() {
  if [[ -n $MASTER_PORT ]] || ((NNODES > 1)); then
    echo "${MASTER_PORT:-29500}"
  else
    "$PYTHON" -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
  fi
}

with_torchrun() {
  # The ranks save on SIGTERM or SIGUSR1, and torchrun would kill them 30 seconds later.
  # A PyTorch that lacks these options would refuse them as flags, and ignores them as variables.
  export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}
  export PET_SIGNALS_TO_HANDLE=${PET_SIGNALS_TO_HANDLE:-SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1}
  export PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}
  logged "$PYTHON" -P -m commands.torchrun --nproc_per_node "$N_GPU" --nnodes "$NNODES" --node_rank "$NODE_RANK" \
    --master_addr "$MASTER_ADDR" --master_port "$(port)" "$ROOT/$1" "${FLAGS[@]}" "${EXTRA_FLAGS[@]}"
}

with_deepspeed() {
  # DeepSpeed's launcher passes no signal on, so it serves only to reach the nodes of a hostfile.
  if [[ -z $HOSTFILE ]]; then
    with_torchrun "$1"
  else
    logged "$PYTHON" -m deepspeed.launcher.runner --hostfile "$HOSTFILE" --master_port "$(port)" \
      "$ROOT/$1" "${FLAGS[@]}" "${EXTRA_FLAGS[@]}"
  fi
}

pretrain_flags() {
  : "${EXPERIMENT_NAME:=pretrain}"
  FLAGS=(--save "$SAVE_PATH" --experiment-name "$EXPERIMENT_NAME" --model-parallel-size "$MP_SIZE" --resume)
  # shellcheck disable=SC2154 # the configuration file sets it, under its 2021 name
  add_flags "$gpt_options"
}
