EXPERIMENT_NAME=blocklm-10b
gpt_options="--block-lm --task-mask --bert-prob 0.5 --gap-sentence-prob 0.3 --gpt-min-ratio 0.25
  --block-mask-prob 0.1 --short-seq-prob 0.02 --num-layers 48 --hidden-size 4096 --num-attention-heads 64
  --seq-length 512 --max-position-embeddings 1024 --tokenizer-type GPT2BPETokenizer
  --train-data $(printf %q "${TRAIN_DATA:-$DATA_ROOT/corpus.jsonl}") --split 949,50,1
  --train-iters 250000 --lr-decay-style cosine --lr-decay-iters 175000 --warmup 0.04 --save-interval 2000
  --checkpoint-activations --fp16"
