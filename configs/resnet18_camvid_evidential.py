# The control with an evidential head and loss. It trains on a CPU.
_base_ = "resnet18_camvid_control.py"

model = dict(
    decode_head=dict(
        _delete_=True,
        type="EvidentialHead",
        head=_base_.model.decode_head,
        loss_decode=dict(type="EvidentialLoss", order=3),
    )
)
tta_model = dict(type="EvidentialTTAModel")
