"""Sentiment, humour and sarcasm from words, voice and pictures."""
