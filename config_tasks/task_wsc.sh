# Each row needs `candidates`, which the official data lacks: for that, see task_wsc_generative.sh.
TASK_NAME=WSC
EXPERIMENT_NAME=$MODEL_TYPE-wsc
DATA_PATH=$DATA_ROOT/WSC-negative
MAX_SEQ_LEN=128
BATCH_SIZE=16
LR_SINGLE=1e-5
EPOCH_SINGLE=50
XXLARGE_EPOCH=100
TRAIN_ARGS="--lr-decay-style linear --warmup 0.1 --weight-decay 0.1 --pattern-id 2 --wsc-negative --loss-func mix --length-penalty 1"
COMMON_ARGS="--log-interval 50"
