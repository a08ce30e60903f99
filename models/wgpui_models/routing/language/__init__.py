"""transformers' language models. A family's module has the name of transformers' own folder for it.

It is imported only for a model of that family, since transformers imports flash-linear-attention with Qwen3.5.
"""

FAMILIES = ("llama", "qwen3_5")
