"""Text to calibrate or to evaluate on: from files, texts, chats and token ids to windows of tokens."""
