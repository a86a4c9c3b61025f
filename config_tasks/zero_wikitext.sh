TASK_NAME=wikitext
EXPERIMENT_NAME=$MODEL_TYPE-wikitext
DATA_PATH=$DATA_ROOT/wiki.test.tokens
EVALUATE_ARGS="--eval-batch-size 16 --seq-length 512 --overlapping-eval 256"
