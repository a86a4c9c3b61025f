# shellcheck shell=bash
# Shared by the scripts beside it. docs/reference.md lists the variables that they read.
set -eo pipefail

ROOT=$(cd -P "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [[ -z $PYTHON && -z $VIRTUAL_ENV && -x $ROOT/.venv/bin/python ]]; then
  PYTHON=$ROOT/.venv/bin/python
fi
# An installed copy is the package mastercopy.trainer, and only a checkout must be on Python's path.
export PYTHONSAFEPATH=1
[[ -f $ROOT/__init__.py ]] || export PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}
: "${PYTHON:=python}" "${DATA_ROOT:=data}" "${CHECKPOINT_PATH:=checkpoints}" "${SAVE_PATH:=checkpoints}"
: "${N_GPU:=1}" "${MP_SIZE:=1}" "${NNODES:=1}" "${NODE_RANK:=0}" "${MASTER_ADDR:=127.0.0.1}"

fail() {
  echo "error: ${*//[[:cntrl:]]/?}" >&2
  exit 1
}

[[ $N_GPU$MP_SIZE$NNODES != *[!0-9]* ]] || fail "N_GPU, MP_SIZE and NNODES must be whole numbers."

# Prints the comment at the top of the script, and what all scripts have in common.
show_help() {
  sed -n '/^# shellcheck/q; s/^# //p' "$0"
  cat <<TEXT

A file is looked for here, and then in $ROOT/config_tasks.
Flags win over those of the files, and \`mastercopy finetune --help\` and the like list them.
With --load-pretrained and a checkpoint of your own, no MODEL_PRESET is needed.

  DATA_ROOT=$DATA_ROOT  CHECKPOINT_PATH=$CHECKPOINT_PATH  SAVE_PATH=$SAVE_PATH  N_GPU=$N_GPU  MP_SIZE=$MP_SIZE
  NNODES=$NNODES  NODE_RANK=$NODE_RANK  MASTER_ADDR=$MASTER_ADDR  PYTHON=$PYTHON
TEXT
}

# Prints the last value of the flag $1 among the other arguments, where it may be shortened to $2 characters.
value_of() {
  local flag=$1 shortest=$2 name value=
  shift 2
  while [[ $# -gt 0 ]]; do
    name=${1%%=*}
    if [[ $name == "$flag" || (${#name} -ge $shortest && $flag == "$name"*) ]]; then
      if [[ $1 == *=* ]]; then value=${1#*=}; else value=$2; fi
    fi
    shift
  done
  printf %s "$value"
}

# Succeeds if the model preset $1 describes the user's model: one of 2021, which records too little, or one of that shape.
describes() {
  local name words shape=()
  read -rd '' -a words < <(tr -d '"' <"$1") || true
  for name in num-layers hidden-size num-attention-heads tokenizer-type; do
    shape+=("$(value_of "--$name" 99 "${words[@]}")")
  done
  [[ $OWN_KIND == 2021 || $OWN_SHAPE == "${shape[*]}" || $OWN_SHAPE == "${shape[*]:0:3} *" ]]
}

# Sources the configuration files at the front of the arguments, and leaves the rest in EXTRA_FLAGS.
# A task preset that comes alone is preceded by the model preset $1, unless the flags name a model of another kind.
read_configs() {
  local default_model=$1 files=() file own
  shift
  for file in "$@"; do
    [[ $file != --help && $file != -h ]] || { show_help && exit; }
  done
  while [[ $# -gt 0 && $1 != -* ]]; do
    files+=("$1")
    shift
  done
  EXTRA_FLAGS=("$@")
  own=$(value_of --load-pretrained 8 "$@")
  own=${own:-$(value_of --load 6 "$@")}
  if [[ -n $own && -n $default_model ]]; then
    { read -r OWN_KIND && read -r OWN_SHAPE && read -r OWN_TASK; } < <("$PYTHON" "$ROOT/commands/describe.py" "$own") ||
      fail "$PYTHON cannot run mastercopy. Set PYTHON to the interpreter that has it."
  fi
  [[ ${#files[@]} -gt 0 || ($0 == *generate_block.sh && -n $own) ]] || fail "usage: $(show_help | sed -n 1p)"
  if [[ ${#files[@]} -eq 1 && -n $default_model ]]; then
    file=${MODEL_CONFIG:-$ROOT/config_tasks/$default_model}
    if [[ -z $own || -n $MODEL_CONFIG ]] || describes "$file"; then
      files=("$file" "${files[@]}")
    else
      [[ $OWN_KIND != encoder ]] || MODEL_ARGS=--pretrained-bert
      [[ ! $own =~ /(best|release|[0-9]+)/*$ ]] || own=$(dirname "$own")
      # shellcheck disable=SC2034 # the task preset names the experiment after it
      MODEL_TYPE=$(basename "$own")
    fi
  fi
  for file in "${files[@]}"; do
    [[ -f $file || ! -f $ROOT/config_tasks/${file#config_tasks/} ]] || file=$ROOT/config_tasks/${file#config_tasks/}
    [[ -f $file ]] || fail "$file does not exist."
    # shellcheck source=/dev/null
    source "$file"
  done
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
  # With --deterministic the microbatch must not follow the ranks, so it keeps its default size.
  if [[ $others =~ --deterministic(=true)?[[:space:]] && ! $others =~ --(gradient-accumulation-steps|deepspeed.config) ]]; then
    [[ $others == *--global-batch-size* ]] || FLAGS+=(--global-batch-size "$BATCH_SIZE")
    return 0
  fi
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
  [[ -n $TASK_NAME ]] || fail "no TASK_NAME is set. Give a task preset, after the model preset if there is one."
  FLAGS=(--experiment-name "$EXPERIMENT_NAME" --task "$TASK_NAME" --fp16 --model-parallel-size "$MP_SIZE")
  local given=" $MODEL_ARGS $TRAIN_ARGS $COMMON_ARGS $TASK_ARGS $EVALUATE_ARGS ${EXTRA_FLAGS[*]} "
  # A flag that has no effect would get a notice, although the user never typed it.
  [[ ! $given =~ [[:space:]]--(load|config)[[:space:]=] ]] || FLAGS+=(--finetune)
  add_run_flags "$given"
}

# Adds where the run saves and how it treats an earlier one, unless the flags $1 say so.
add_run_flags() {
  [[ $1 =~ [[:space:]]--(resume|overwrite)[[:space:]] ]] || FLAGS+=(--resume-if-same)
  [[ $1 =~ [[:space:]]--no-save[[:space:]] ]] && return
  [[ $0 == *evaluate_lm.sh && ! $1 =~ --(resume|load[[:space:]=]) ]] || FLAGS+=(--save "$SAVE_PATH")
}

# Recomputing activations takes a third more time, so only models above GLM's 515M get it.
# A model whose flags give no width counts as large under DeepSpeed.
recompute_if_large() {
  local width
  width=$(value_of --hidden-size 10 "${FLAGS[@]}" "${EXTRA_FLAGS[@]}")
  [[ " ${FLAGS[*]} " != *" --checkpoint-activations"* ]] || return 0
  if [[ $width =~ ^[0-9]+$ ]]; then ((10#$width > 1152)); else [[ ${0##*/} == ds_* ]]; fi || return 0
  FLAGS+=(--checkpoint-activations)
}

superglue_flags() {
  start_finetune_flags
  FLAGS+=(--data-dir "$DATA_PATH" --seq-length "$MAX_SEQ_LEN" --eval-batch-size 16 --save-epoch 100000)
  [[ "$MODEL_ARGS ${EXTRA_FLAGS[*]}" == *--pretrained-bert* ]] || FLAGS+=(--cloze-eval)
  add_flags "$MODEL_ARGS" "$TRAIN_ARGS" "$COMMON_ARGS"
  recompute_if_large
}

seq2seq_flags() {
  start_finetune_flags
  FLAGS+=(--data-dir "$DATA_PATH")
  [[ -z $EPOCH_SINGLE ]] || FLAGS+=(--epochs "$EPOCH_SINGLE")
  [[ -z $LR_SINGLE ]] || FLAGS+=(--lr "$LR_SINGLE")
  [[ -z $BATCH_SIZE ]] || add_batch_size $((N_GPU * NNODES))
  add_flags "$MODEL_ARGS" "$TRAIN_ARGS" "$COMMON_ARGS" "$TASK_ARGS"
  recompute_if_large
  keep_recorded_task
}

# Replaces the script by a command, so that a signal to the script reaches it.
# Its output is copied to logs/<experiment name>.txt, by a tee that outlives the signal to show the last save.
logged() {
  local name log
  name=$(value_of --experiment-name 5 "${FLAGS[@]}" "${EXTRA_FLAGS[@]}")
  log=logs/${name//\//_}.txt
  mkdir -p logs
  : >>"$log"
  if [[ -n $MASTERCOPY_SCRIPT_AT_TERMINAL ]]; then
    exec "$@" > >(trap '' INT TERM HUP USR1 && exec tee >(without_bar >>"$log")) 2>&1
  fi
  exec "$@" > >(trap '' INT TERM HUP USR1 && exec tee -a "$log") 2>&1
}

# Drops what a terminal would have erased, and its escape codes.
without_bar() {
  LC_ALL=C sed -u 's/.*\x1b\[2K//; s/\x1b\[[0-9;?]*[A-Za-z]//g'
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
  [[ ! -t 1 ]] || export MASTERCOPY_SCRIPT_AT_TERMINAL=1
  logged "$PYTHON" "$ROOT/commands/torchrun.py" --nproc_per_node "$N_GPU" --nnodes "$NNODES" --node_rank "$NODE_RANK" \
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
  FLAGS=(--experiment-name "$EXPERIMENT_NAME" --model-parallel-size "$MP_SIZE")
  # shellcheck disable=SC2154 # the configuration file sets it, under its 2021 name
  add_run_flags " $gpt_options ${EXTRA_FLAGS[*]} "
  add_flags "$gpt_options"
  # The preset's schedule was chosen for the preset's own length.
  local planned
  planned=$(value_of --train-iters 9 "${FLAGS[@]}")
  [[ -z $planned || $gpt_options != *--lr-decay-iters* || ${EXTRA_FLAGS[*]} == *--lr-decay-i* ]] ||
    FLAGS+=(--planned-iters "$planned")
}

# Drops the presets' pattern, lengths and decoding where a model that was finetuned on this task is only scored.
keep_recorded_task() {
  [[ $(value_of --epochs 5 "${EXTRA_FLAGS[@]}") == 0 && $OWN_TASK == "${TASK_NAME,,}" ]] || return 0
  local index
  for index in "${!FLAGS[@]}"; do
    case ${FLAGS[index]-} in
      --cloze-eval | --multi-token | --wsc-negative | --select-topk) unset 'FLAGS[index]' ;;
      --pattern-id | --*seq-length | --num-beams | --length-penalty | --min-tgt-length | --no-repeat-ngram-size)
        unset 'FLAGS[index]' 'FLAGS[index+1]'
        ;;
    esac
  done
}
