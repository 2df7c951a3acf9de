"""From text to the engine's requests, and from its tokens back to text.

`LLM`, `AsyncLLM` and the server all go through here. Nothing in this package imports torch.

    frontend    puts the rest together, and makes a plan of each request
    job         what a caller asks for
    tokenizer/  between text and token ids
    chat/       from messages to a prompt's text
    inputs/     from prompts and `SamplingParams` to `EngineRequest`s
    output/     from `Update`s to text that ends at the right place
    parsing/    from that text to reasoning, content and tool calls
"""
