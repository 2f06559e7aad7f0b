# The control, with the thin-object recipe: oversampling, pasted objects, losses on boundaries and
# regions, and heads that learn SAM 2.1's outlines, each thin class's own, and SAM 2.1's features.
_base_ = "segformer_b1_control.py"

model = dict(
    decode_head=dict(
        loss_decode=[
            dict(type="BoundaryWeightedLoss", thin_offset=0.25),
            dict(type="SoftDiceLoss", thin_offset=0.25, thin_weight=3.0, loss_weight=2.5),
            dict(type="RegionInformationLoss", thin_offset=0.25),
        ]
    ),
    auxiliary_head=[
        dict(type="BoundaryHead", in_channels=[64, 128, 320, 512]),
        dict(type="ClassEdgeHead", in_channels=256, loss_weight=5.0),
        dict(type="FeatureHead", in_channels=[320, 512], in_index=[2, 3], decoder_channels=256),
    ],
)
train_pipeline = _base_.train_pipeline
train_pipeline.insert(2, dict(type="LoadEdges", teacher=dict(prompt="boxes")))
train_pipeline.insert(3, dict(type="PasteThinObjects", count=40))
train_pipeline.insert(4, dict(type="LoadFeatures"))
train_pipeline[-1].type = "PackWithFeatures"
train_dataloader = dict(
    sampler=dict(type="ThinClassSampler"), dataset=dict(pipeline=train_pipeline)
)
