MODEL_TYPE=blocklm-2B
MODEL_ARGS="--block-lm --task-mask --num-layers 36 --hidden-size 2048 --num-attention-heads 32 --max-position-embeddings 1024
  --tokenizer-type GPT2BPETokenizer
  --load-pretrained $(printf %q "$CHECKPOINT_PATH/blocklm-2b-512")"
