"""Conversations: reading them, rendering them with a chat template, and finding the tokens to train on.

1. `chat_tokenizer` (model/chat_tokenizer.py) puts the template, its tokens and its stopping ids into the tokenizer's
   files, which checkpoints and exports keep.
2. `conversation_of` (conversations.py) turns a row into messages.
3. `ChatTemplate` (template.py) has learnt from a few probes in which form the template takes them,
   and which token ends a turn.
4. For each reply, `turn_at` (turns.py) renders the prompt of inference, and the conversation up to that reply.
   The difference is what the model must write.
5. `encode` (samples.py) tokenises both, and joins turns into one sample while each prompt continues the last.
   The samples go into the corpus cache.
"""
