"""Converts between conversations and tokens: the tokenizer, chat templates, reply parsers and grammars."""
