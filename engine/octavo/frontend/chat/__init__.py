"""From messages to a prompt's text.

rendering     checks a conversation and runs the chat template on it
template      reads and tries the template that `--chat-template` names
fitting/      reshapes a conversation that a template would refuse or cut short
call_formats  writes earlier tool calls as the model would have written them
"""

from octavo.frontend.chat.rendering import Conversation, content_text, find_template, render_chat

__all__ = ["Conversation", "content_text", "find_template", "render_chat"]
