"""NVFlare client script that adds noise to the weights instead of training."""

import nvflare.client as flare
import torch

flare.init()
while flare.is_running():
    weights = flare.receive().params["weights"]
    trained = {"weights": weights + torch.randn_like(weights) / 1000}
    flare.send(flare.FLModel(params=trained, meta={"NUM_STEPS_CURRENT_ROUND": 1}))
