_base_ = "segformer_b1_paper_w1.py"

model = dict(decode_head=dict(loss_decode=dict(order=3)))
