# The zoo's SegFormer-B1, fine-tuned to be evidential. Its control is segformer_b1_control.
_base_ = "segformer_b1_control.py"

model = dict(
    decode_head=dict(
        _delete_=True,
        type="EvidentialHead",
        head=_base_.model.decode_head,
        loss_decode=dict(type="EvidentialLoss", order=3),
    )
)
tta_model = dict(type="EvidentialTTAModel")
