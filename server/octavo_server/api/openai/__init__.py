"""OpenAI's protocol, with the fields that vLLM adds to it."""
