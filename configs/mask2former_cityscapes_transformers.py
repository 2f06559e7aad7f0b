# Mask2Former with Swin-T, for `test` only. MMSeg's own needs MMDetection and compiled ops.
_base_ = ["_base_/cityscapes.py", "_base_/runtime.py"]

model = dict(
    type="TransformersSegmentor",
    name="facebook/mask2former-swin-tiny-cityscapes-semantic",
    classes="cityscapes",
)
train_dataloader = None
