EXPERIMENT_NAME=blocklm-blank
gpt_options="--block-lm --bert-prob 1.0 --num-layers 12 --hidden-size 768 --num-attention-heads 12
  --seq-length 512 --max-position-embeddings 512 --tokenizer-type BertWordPieceTokenizer --tokenizer-model-type bert-base-uncased
  --train-data $(printf %q "${TRAIN_DATA:-$DATA_ROOT/corpus.jsonl}") --split 949,50,1
  --train-iters 150000 --lr-decay-style cosine --lr-decay-iters 120000 --lr-decay-ratio 0.05 --warmup 0.05 --fp16"
