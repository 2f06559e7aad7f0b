# The teacher on Cityscapes at full resolution, in two tiles an image.
_base_ = ["_base_/teacher.py", "_base_/cityscapes.py", "_base_/runtime.py"]

model = dict(
    data_preprocessor=dict(size=(448, 448)),
    backbone=dict(cell_size=32),
    decode_head=dict(num_classes=19),
    test_cfg=dict(crop_size=(1088, 1088), stride=(960, 960)),
)
train_pipeline = [
    dict(type="LoadFrame"),
    dict(type="LoadLabel"),
    dict(type="PackTileCrop", crop_size=448, cell_size=32, tile_size=1088, tile_stride=960),
]
train_dataloader = dict(
    sampler=dict(type="ThinClassSampler"), dataset=dict(pipeline=train_pipeline)
)
train_cfg = dict(type="IterBasedTrainLoop", max_iters=6000, val_interval=6000)
