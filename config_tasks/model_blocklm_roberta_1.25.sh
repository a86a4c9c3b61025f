MODEL_TYPE=blocklm-roberta-1.25
MODEL_ARGS="--block-lm --task-mask --num-layers 24 --hidden-size 1152 --num-attention-heads 18 --max-position-embeddings 1024
  --tokenizer-type GPT2BPETokenizer --tokenizer-model-type roberta
  --load-pretrained $(printf %q "$CHECKPOINT_PATH/blocklm-roberta-1.25-blank04-22-14-01")"
