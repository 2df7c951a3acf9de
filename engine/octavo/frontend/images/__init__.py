"""From a request's images to the pixels and the placeholder tokens that the engine takes."""
