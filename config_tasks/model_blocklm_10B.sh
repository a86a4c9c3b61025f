MODEL_TYPE=GLM-10B
MODEL_ARGS="--block-lm --task-mask --num-layers 48 --hidden-size 4096 --num-attention-heads 64 --max-position-embeddings 1024
  --tokenizer-type GPT2BPETokenizer
  --load-pretrained $(printf %q "$CHECKPOINT_PATH/glm-10b-1024")"
