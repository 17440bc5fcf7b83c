"""From text to token ids, from logits to the next token, and back to text."""
