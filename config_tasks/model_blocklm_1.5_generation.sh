MODEL_TYPE=blocklm-1.5-generation
MODEL_ARGS="--block-lm --num-layers 30 --hidden-size 1152 --num-attention-heads 18 --max-position-embeddings 512
  --tokenizer-type BertWordPieceTokenizer --tokenizer-model-type bert-large-uncased
  --load-pretrained $(printf %q "$CHECKPOINT_PATH/blocklm-1.5-generation")"
