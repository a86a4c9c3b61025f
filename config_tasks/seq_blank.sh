TASK_NAME=blank
EXPERIMENT_NAME=$MODEL_TYPE-blank
DATA_PATH=$DATA_ROOT/blank_yahoo
TRAIN_ARGS="--epochs 5 --lr 1e-5 --lr-decay-style linear --warmup 0.06 --weight-decay 0.1 --label-smoothing 0.1"
COMMON_ARGS="--log-interval 50"
TASK_ARGS="--src-seq-length 256 --tgt-seq-length 200 --blank-maskratio 0.1"
