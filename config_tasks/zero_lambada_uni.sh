TASK_NAME=lambda
EXPERIMENT_NAME=$MODEL_TYPE-lambada_uni
DATA_PATH=$DATA_ROOT/lambada_test.jsonl
EVALUATE_ARGS="--eval-batch-size 16 --seq-length 512 --unidirectional"
