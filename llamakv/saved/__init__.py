"""What chat keeps in the data folder: conversations and the input history. Nothing here loads a model."""
