# The teacher on all of CamVid's labels. It trains on a CPU, from cached features.
_base_ = ["_base_/teacher.py", "_base_/camvid.py", "_base_/runtime.py"]

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadLabel"),
    dict(type="Resize", scale=(480, 360), keep_ratio=True),
    dict(type="PackTileCrop", crop_size=140, cell_size=20, tile_size=680, tile_stride=600),
]
train_dataloader = dict(
    batch_size=8, sampler=dict(type="ThinClassSampler"), dataset=dict(pipeline=train_pipeline)
)
train_cfg = dict(type="IterBasedTrainLoop", max_iters=1000, val_interval=1000)
default_hooks = dict(checkpoint=dict(interval=200))
