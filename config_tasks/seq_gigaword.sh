TASK_NAME=gigaword
EXPERIMENT_NAME=$MODEL_TYPE-gigaword
DATA_PATH=$DATA_ROOT/org_data
TRAIN_ARGS="--epochs 10 --lr 3e-5 --lr-decay-style linear --warmup 0.06 --weight-decay 0.1 --label-smoothing 0.1"
COMMON_ARGS="--log-interval 50"
TASK_ARGS="--src-seq-length 192 --tgt-seq-length 32
  --num-beams 5 --length-penalty 0.6 --min-tgt-length 0 --no-repeat-ngram-size 3 --select-topk"
