_base_ = "../../configs/resnet18_camvid_sam_boundary.py"
