MODEL_TYPE=blank-large
MODEL_ARGS="--block-lm --num-layers 24 --hidden-size 1024 --num-attention-heads 16 --max-position-embeddings 512
  --tokenizer-type BertWordPieceTokenizer --tokenizer-model-type bert-large-uncased
  --load-pretrained $(printf %q "$CHECKPOINT_PATH/blocklm-large-blank")"
