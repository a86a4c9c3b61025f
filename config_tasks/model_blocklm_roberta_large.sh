MODEL_TYPE=blocklm-roberta-large
MODEL_ARGS="--block-lm --num-layers 24 --hidden-size 1024 --num-attention-heads 16 --max-position-embeddings 512
  --tokenizer-type GPT2BPETokenizer --tokenizer-model-type roberta
  --load-pretrained $(printf %q "$CHECKPOINT_PATH/blocklm-roberta-large-blank")"
