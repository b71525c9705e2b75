"""Segmentation and detection: torchvision's heads on an encoder, trained on VOC- or COCO-format data."""
