# SegFormer-B0 at 640 x 400 on off-road terrain, from ImageNet weights.
_base_ = ["_base_/segformer_b1.py", "_base_/rellis3d.py", "_base_/runtime.py"]

pretrained = "https://download.openmmlab.com/mmsegmentation/v0.5/pretrain/segformer/mit_b0_20220624-7e0fe6dd.pth"
model = dict(
    data_preprocessor=dict(size=(400, 640)),
    backbone=dict(embed_dims=32, init_cfg=dict(type="Pretrained", checkpoint=pretrained)),
    decode_head=dict(in_channels=[32, 64, 160, 256], num_classes=19),
    test_cfg=dict(_delete_=True, mode="whole"),
)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=6e-5, weight_decay=0.01),
    paramwise_cfg=dict(custom_keys=dict(norm=dict(decay_mult=0.0), head=dict(lr_mult=10.0))),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, end=500, by_epoch=False),
    dict(type="PolyLR", power=1.0, by_epoch=False),
]
train_cfg = dict(type="IterBasedTrainLoop", max_iters=20000, val_interval=4000)
default_hooks = dict(checkpoint=dict(save_best="mIoU"))
