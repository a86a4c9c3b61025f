TASK_NAME=cnn_dm_original
EXPERIMENT_NAME=$MODEL_TYPE-cnndm_org
DATA_PATH=$DATA_ROOT/cnn_dm_original
TRAIN_ARGS="--epochs 10 --lr 1e-5 --lr-decay-style linear --warmup 0.06 --weight-decay 0.1 --label-smoothing 0.1"
COMMON_ARGS="--log-interval 50 --max-position-embeddings 1024"
TASK_ARGS="--src-seq-length 608 --tgt-seq-length 160
  --num-beams 5 --length-penalty 0.7 --min-tgt-length 55 --no-repeat-ngram-size 3 --select-topk"
