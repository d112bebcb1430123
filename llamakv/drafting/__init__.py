"""Guessing a reply's next tokens from earlier text, so that one step can check several."""
