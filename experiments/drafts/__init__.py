"""When do drafts pay?

Speeds are against serial decoding, and one in brackets is within the noise. `depth` and `fresh`
continue held-out prompts of 64 tokens by 96 with the bundled model. `edit` is simulated: the trunk
does its work, and is then made to repeat a prompt with a tenth replaced. `deep` has the published
48 layers and vocabulary, with 64 random experts in UD-Q4_K_XL's types, and needs 15 GB of disk and
18 of memory. Its head does all its work, but acceptance is simulated at the published 80%, 59% and
41%. `--part` chooses among the four.
"""
