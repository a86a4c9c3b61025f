MODEL_TYPE=smollm2-135m
MODEL_ARGS="--load-pretrained HuggingFaceTB/SmolLM2-135M"
