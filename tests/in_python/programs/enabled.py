import torch

import spillway

spillway.enable(device_limit="200M", report="run.json")


class Trainer:
    def __init__(self):
        self.model = torch.nn.Linear(4096, 4096).cuda()
        self.history = {"logits": []}

    def evaluate(self, batch):
        self.history["logits"].append(self.model(batch).detach())


trainer = Trainer()
for _ in range(50):
    trainer.evaluate(torch.zeros(256, 4096).cuda())
for holder in spillway.holders():
    print(f"{holder['bytes'] >> 20} MiB in {holder['tensors']} tensors: {holder['path']}")
