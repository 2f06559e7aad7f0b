# The thin-object recipe for the zoo's full schedule, from ImageNet weights. The total batch is 8,
# so on eight GPUs set train_dataloader.batch_size=1.
_base_ = "segformer_b1_sam_boundary.py"

load_from = None
imagenet = (
    "https://download.openmmlab.com/mmsegmentation/v0.5/pretrain/segformer/"
    "mit_b1_20220624-02e5a6a1.pth"
)
model = dict(backbone=dict(init_cfg=dict(type="Pretrained", checkpoint=imagenet)))
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(decode_head=dict(lr_mult=10.0))))
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-6, end=1500, by_epoch=False),
    dict(type="PolyLR", power=1.0, begin=1500, end=160_000, by_epoch=False),
]
train_cfg = dict(max_iters=160_000, val_interval=16_000)
default_hooks = dict(checkpoint=dict(interval=16_000))
