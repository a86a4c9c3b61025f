TASK_NAME=cnn_dm
EXPERIMENT_NAME=$MODEL_TYPE-cnndm
DATA_PATH=$DATA_ROOT/cnn_dm
TRAIN_ARGS="--epochs 15 --lr 3e-5 --lr-decay-style linear --warmup 0.06 --weight-decay 0.1 --label-smoothing 0.1"
COMMON_ARGS="--log-interval 50 --max-position-embeddings 1024"
TASK_ARGS="--src-seq-length 608 --tgt-seq-length 160
  --num-beams 5 --length-penalty 0.7 --min-tgt-length 55 --no-repeat-ngram-size 3 --select-topk"
