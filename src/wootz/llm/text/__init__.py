"""Between text and token ids: tokenizers from both containers, chat templates, and text as it streams."""
