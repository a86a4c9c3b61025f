TASK_NAME=customization
EXPERIMENT_NAME=$MODEL_TYPE-customization
DATA_PATH=$DATA_ROOT/customization
TRAIN_ARGS="--epochs 10 --lr 1e-5 --lr-decay-style linear --warmup 0.06 --weight-decay 0.1 --label-smoothing 0.1"
COMMON_ARGS="--log-interval 50"
TASK_ARGS="--num-beams 5 --length-penalty 0.7"
