_base_ = "../../configs/resnet18_camvid_control.py"
