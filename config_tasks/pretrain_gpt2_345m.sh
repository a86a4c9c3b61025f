EXPERIMENT_NAME=gpt2-345m
gpt_options="--num-layers 24 --hidden-size 1024 --num-attention-heads 16
  --seq-length 1024 --max-position-embeddings 1024 --tokenizer-type GPT2BPETokenizer
  --train-data $(printf %q "${TRAIN_DATA:-$DATA_ROOT/corpus.jsonl}") --split 949,50,1
  --batch-size 8 --train-iters 320000 --lr 1.5e-4 --lr-decay-style cosine --fp16"
