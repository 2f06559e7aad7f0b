_base_ = "deeplabv3plus_r50_paper_w1.py"

model = dict(decode_head=dict(loss_decode=dict(order=2)))
