"""Plumbing that every layer shares: errors, logging, flags, processes, batching and atomic writes."""
