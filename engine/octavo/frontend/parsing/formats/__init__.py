"""One file for each way of writing tool calls: how to read it, and a grammar that forces it."""
