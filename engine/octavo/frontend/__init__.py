"""From text to the engine's requests, and from its tokens back to text.

`LLM` and the server both go through here. Nothing in this package imports torch.

    chat          messages -> prompt text
    dialects      messages -> the shape that a template expects
    deepseek      templates for the models that are published without one
    tokenizer     text <-> token ids
    pretrained    a checkpoint's files -> transformers' tokenizer
    tekken        Mistral's own vocabulary file -> a tokenizer
    byte_level    bytes <-> the characters that stand for them in a vocabulary
    defaults      the model's generation config
    model_rules   the tokens that it forbids -> biases and bans
    validation    the ranges of `SamplingParams`
    prompts       prompt + `SamplingParams` -> `EngineRequest`s
    detokenizer   token ids -> text, as they arrive
    stop_strings  text -> text that is safe to show
    answer        updates -> text that ends at the right place
"""
