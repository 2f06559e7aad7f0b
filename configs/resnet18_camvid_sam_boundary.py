# The control, with the thin-object recipe: a loss that stresses boundaries, Dice, pasted objects,
# oversampling, and a boundary head that learns SAM 2.1's outlines.
_base_ = "resnet18_camvid_control.py"

model = dict(
    decode_head=dict(loss_decode=[dict(type="BoundaryWeightedLoss"), dict(type="SoftDiceLoss")]),
    auxiliary_head=dict(type="BoundaryHead", in_channels=[64, 128, 256, 512]),
)
train_pipeline = _base_.train_pipeline
train_pipeline[2].update(thin_share=0.3)
train_pipeline.insert(2, dict(type="LoadEdges", teacher=dict(prompt="boxes")))
train_pipeline.insert(3, dict(type="PasteThinObjects"))
train_dataloader = dict(
    sampler=dict(type="ThinClassSampler"), dataset=dict(pipeline=train_pipeline)
)
