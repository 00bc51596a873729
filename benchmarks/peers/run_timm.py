"""Prints timm's features of uint8 images `[B, H, W, 3]`, as one line of JSON.

python run_timm.py HUB_ID|FOLDER IMAGES.npy
"""

import json
import os
import sys

import numpy as np
import timm
import torch

if __name__ == "__main__":
    source = f"{'local-dir' if os.path.isdir(sys.argv[1]) else 'hf-hub'}:{sys.argv[1]}"
    model = timm.create_model(source, pretrained=True, num_classes=0).eval()
    mean, std = (np.array(model.pretrained_cfg[name]) for name in ("mean", "std"))
    pixels = torch.tensor((np.load(sys.argv[2]) / 255 - mean) / std, dtype=torch.float32)
    with torch.no_grad():
        features = model(pixels.permute(0, 3, 1, 2))
    print(json.dumps({"features": features.tolist()}))
