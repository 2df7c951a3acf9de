# Reasoning and tool calls on one GPU. Both formats are recognised from the chat template.
model: Qwen/Qwen3-8B
served-model-name: qwen3-8b
max-model-len: 32K
default-chat-template-kwargs:
  enable_thinking: true
