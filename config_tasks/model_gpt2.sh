MODEL_TYPE=gpt2
MODEL_ARGS="--load-pretrained openai-community/gpt2"
