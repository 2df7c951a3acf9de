"""From prompts and `SamplingParams` to the engine's requests.

builder            tokenizes, applies the model's defaults and builds `EngineRequest`s
validation         the ranges of `SamplingParams`
generation_config  the model's own defaults
model_rules        the tokens that its generation config forbids
"""
