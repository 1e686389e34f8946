"""When do drafts pay?

`depth`, `fresh` and `batch` continue held-out prompts of 64 tokens by 96 with the bundled model,
and `batch` does so 16 at a time. `edit` is simulated: the trunk does its work, and is then made to
repeat a prompt with a tenth replaced. `deep` has the published 48 layers and vocabulary, with 64
random experts in UD-Q4_K_XL's types, and needs 15 GB of disk and 18 of memory. Its head and routers
do all their work, but their choices are simulated: drafts survive at the published 80%, 59% and
41%, with confidences drawn from the bundled head's, and four tokens touch 26.5 experts in a layer.
Speeds are medians over passes on one engine. `--part` chooses among the five.
"""
