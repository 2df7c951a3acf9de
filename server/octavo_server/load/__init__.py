"""A load tester for any OpenAI-compatible server. Nothing here imports torch."""
