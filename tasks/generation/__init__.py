"""Text generation: prompts, the decoding loop, beam search and sampling."""
