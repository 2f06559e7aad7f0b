# Frozen DINOv2 and SAM 2.1 encoders under a small decoder, for images of about 480 x 360 px.
model = dict(
    type="FoundationSegmentor",
    data_preprocessor=dict(
        type="SegDataPreProcessor", bgr_to_rgb=True, size=(140, 140), seg_pad_val=255
    ),
    backbone=dict(
        type="FrozenEncoders",
        encoders=["facebook/dinov2-small", "facebook/sam2.1-hiera-tiny"],
        cell_size=20,
    ),
    decode_head=dict(
        type="FeatureFusionHead",
        num_classes=11,
        ignore_index=255,
        loss_decode=[
            dict(type="BoundaryWeightedLoss", by_class=0.5),
            dict(type="SoftDiceLoss", loss_weight=2.0, thin_weight=3.0),
        ],
    ),
    test_cfg=dict(mode="slide", crop_size=(680, 680), stride=(600, 600)),
)
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="AdamW", lr=6e-3, weight_decay=0.05))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, end=30, by_epoch=False),
    dict(type="PolyLR", power=1.0, by_epoch=False),
]
