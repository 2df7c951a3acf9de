"""The models that guess: MTP heads, EAGLE-3, a whole small model, Gemma's assistant and DFlash."""
