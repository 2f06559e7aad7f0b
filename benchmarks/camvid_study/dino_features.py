# The recipe without BoundaryHead, whose FeatureHead learns DINOv2's features.
_base_ = "full.py"

_base_.model.auxiliary_head.pop(0)
_base_.train_dataloader.dataset.pipeline[4].model = "facebook/dinov2-small"
_base_.train_dataloader.dataset.pipeline.pop(2)
