"""From the engine's updates back to text.

answer        follows one sequence and decides where its text ends
detokenizer   turns token ids into text as they arrive
stop_strings  holds back text that may be the start of a stop string
delta         what one token adds to a choice
"""
