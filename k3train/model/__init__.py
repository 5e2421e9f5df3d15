"""Kimi K3 as plain modules.

Shapes: B rows, T tokens, d the model's width, H heads, E experts, k chosen experts.
No module assumes how many heads, experts or tokens it holds, so `k3train.parallel` can cut its weights and
replace its seams: a layer's `product`, `Recurrence`, `Attend`, `Dispatch`,
the head's `VocabularyShare`, and a range of layers.
"""
