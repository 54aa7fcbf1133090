"""Write vision models as their publishers do, with transformers' answers. This needs torch.

    python vision_reference.py FOLDER...

Each folder has a config.json, and an inputs.npz with the arguments of one forward pass. It gets
model.safetensors with random weights, and logprobs.npy.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForImageTextToText


def write_reference(folder):
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        noise = torch.randn_like(weight)
        if weight.ndim > 1:
            weight.copy_(noise / weight[0].numel() ** 0.5)
        else:
            weight.copy_(noise - 3 if name.endswith("A_log") else weight + 0.1 * noise)
    model.save_pretrained(folder / "saved")
    shutil.move(folder / "saved/model.safetensors", folder)
    inputs = {
        name: torch.from_numpy(array) for name, array in np.load(folder / "inputs.npz").items()
    }
    np.save(folder / "logprobs.npy", model(**inputs).logits[0].log_softmax(-1).numpy())


if __name__ == "__main__":
    with torch.no_grad():
        for name in sys.argv[1:]:
            write_reference(Path(name))
