"""The scale group sizes of quantized weights. This module does not import torch."""

FP8_GROUP_SIZE = 128  # input channels per scale of a block-scaled FP8 weight
FP4_GROUP_SIZE = 16  # input channels per FP8 scale of an NVFP4 weight
