"""LoRA adapters as the `peft` library stores them.

PEFT adapts a linear module or an embedding by its own name. The router and the stacks of experts
are bare parameters in transformers, so their factors carry the name of the module that holds them.
"""
