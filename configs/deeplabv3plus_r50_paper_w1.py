# The paper's DeepLabV3+, with unscaled ReLU evidence. Short runs of this lose rare classes.
_base_ = "_base_/paper_evidential.py"

norm_cfg = dict(type="SyncBN")
model = dict(
    type="EncoderDecoder",
    data_preprocessor=dict(
        type="SegDataPreProcessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        size=_base_.crop_size,
    ),
    backbone=dict(
        type="ResNetV1c",
        depth=50,
        dilations=(1, 1, 2, 4),
        strides=(1, 2, 1, 1),
        contract_dilation=True,
        norm_cfg=norm_cfg,
        init_cfg=dict(type="Pretrained", checkpoint="open-mmlab://resnet50_v1c"),
    ),
    decode_head=dict(
        type="EvidentialHead",
        head=dict(
            type="DepthwiseSeparableASPPHead",
            in_channels=2048,
            channels=512,
            dilations=(1, 12, 24, 36),
            c1_in_channels=256,
            c1_channels=48,
            num_classes=19,
            norm_cfg=norm_cfg,
        ),
        activation="relu",
        evidence_scale=1,
        loss_decode=dict(type="EvidentialLoss", order=1, kl_ramp=(40000, 48000), belief_weight=0),
    ),
    test_cfg=dict(mode="whole"),
)
