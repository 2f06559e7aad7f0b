# The same head on the labels' own outlines.
_base_ = "sam_edges.py"

_base_.train_dataloader.dataset.pipeline[2].teacher = dict(prompt="labels")
