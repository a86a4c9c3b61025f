MODEL_TYPE=bert-base
MODEL_ARGS="--pretrained-bert --tokenizer-model-type bert-base-uncased"
