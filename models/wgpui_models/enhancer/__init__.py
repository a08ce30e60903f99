"""The prompt enhancer: a local language model that rewrites a short idea as the generator wants to read it.

`catalog`, `request`, `styles` and `reply` import no torch.
"""
