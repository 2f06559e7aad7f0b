# SAM 3, prompted with the class names, for `test` only. Its weights are gated on the hub.
_base_ = ["_base_/cityscapes.py", "_base_/runtime.py"]

model = dict(type="ZeroShotSam3", name="facebook/sam3", classes="cityscapes")
train_dataloader = None
