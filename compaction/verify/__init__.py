"""Checks stored traces against the recorded calls, and their logprobs against a model."""
