# The paper's SegFormer, with unscaled softplus evidence. Short runs of this lose rare classes.
_base_ = ["_base_/segformer_b1.py", "_base_/paper_evidential.py"]

imagenet = (
    "https://download.openmmlab.com/mmsegmentation/v0.5/pretrain/segformer/"
    "mit_b1_20220624-02e5a6a1.pth"
)
model = dict(
    data_preprocessor=dict(size=_base_.crop_size),
    backbone=dict(init_cfg=dict(type="Pretrained", checkpoint=imagenet)),
    decode_head=dict(
        _delete_=True,
        type="EvidentialHead",
        head=_base_.model.decode_head,
        activation="softplus",
        evidence_scale=1,
        loss_decode=dict(type="EvidentialLoss", order=1, kl_ramp=(40000, 48000), belief_weight=0),
    ),
)
