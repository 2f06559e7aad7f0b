# The demo's control, with a boundary head on label edges, OHEM, Dice and oversampling.
_base_ = "demo_control.py"

model = dict(
    decode_head=dict(
        loss_decode=[dict(type="OHEMLoss", keep_fraction=0.25), dict(type="SoftDiceLoss")]
    ),
    auxiliary_head=dict(type="BoundaryHead", in_channels=[16, 32, 64, 128], channels=16),
)
train_pipeline = _base_.train_pipeline
train_pipeline[2].update(thin_share=0.5)
train_pipeline.insert(2, dict(type="LoadEdges", teacher=dict(prompt="labels")))
train_dataloader = dict(
    sampler=dict(type="ThinClassSampler"), dataset=dict(pipeline=train_pipeline)
)
