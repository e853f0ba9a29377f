"""A loop over a frozen encoder, fed by a DataLoader."""

import torch
from common import CORES, MODEL, main, paths, save
from tokens import load_image
from transformers import ViTModel


def load_batch(group):
    return torch.cat(list(map(load_image, group)))


@torch.inference_mode()
def run_loop():
    torch.set_num_threads(CORES)
    model = ViTModel.from_pretrained(MODEL, add_pooling_layer=False).eval()
    for pixels in torch.utils.data.DataLoader(paths(), 8, collate_fn=load_batch, num_workers=1):
        save(model(pixels.float().mul_(2 / 255).sub_(1)).last_hidden_state[:, 1:].half().numpy())


if __name__ == "__main__":
    main(globals())
