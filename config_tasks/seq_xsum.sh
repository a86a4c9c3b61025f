TASK_NAME=xsum
EXPERIMENT_NAME=$MODEL_TYPE-xsum
DATA_PATH=$DATA_ROOT/bbc-summary-data
TRAIN_ARGS="--epochs 6 --lr 1e-5 --lr-decay-style linear --warmup 0.06 --weight-decay 0.1 --label-smoothing 0.1"
COMMON_ARGS="--log-interval 50 --max-position-embeddings 1024"
TASK_ARGS="--src-seq-length 608 --tgt-seq-length 60
  --num-beams 6 --length-penalty 1.0 --min-tgt-length 10 --no-repeat-ngram-size 3 --select-topk"
