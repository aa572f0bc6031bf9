"""Clients for vLLM and SGLang servers. They use HTTP, so sampling imports neither package."""
