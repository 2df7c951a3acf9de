"""From a request's pictures to the pixels and the placeholder tokens that the engine takes."""
