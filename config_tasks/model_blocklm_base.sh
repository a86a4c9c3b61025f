MODEL_TYPE=blank-base
MODEL_ARGS="--block-lm --num-layers 12 --hidden-size 768 --num-attention-heads 12 --max-position-embeddings 512
  --tokenizer-type BertWordPieceTokenizer --tokenizer-model-type bert-base-uncased
  --load-pretrained $(printf %q "$CHECKPOINT_PATH/blocklm-base-blank")"
