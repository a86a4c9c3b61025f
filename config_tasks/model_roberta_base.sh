MODEL_TYPE=roberta-base
MODEL_ARGS="--pretrained-bert --tokenizer-model-type roberta-base"
