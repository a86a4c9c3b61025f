MODEL_TYPE=blocklm-large-chinese
MODEL_ARGS="--block-lm --task-mask --num-layers 24 --hidden-size 1024 --num-attention-heads 16 --max-position-embeddings 1024
  --tokenizer-type ChineseSPTokenizer --fix-command-token
  --load-pretrained $(printf %q "$CHECKPOINT_PATH/blocklm-large-chinese")"
