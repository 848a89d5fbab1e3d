"""PyTorch jobs whose need for memory has a known cause. With a second argument, each does the same
work as its verdict advises. A number there is the factor by which the batch shrinks.

usage: pytorch_jobs.py JOB [mended|FACTOR]
"""

import atexit
import os
import signal
import sys

import torch
import torch.nn.attention
from torch import nn

MENDED = len(sys.argv) > 2
MiB = 1 << 20


class Residual(nn.Module):
    def __init__(self, width=1024, depth=4):
        super().__init__()
        self.first, self.last = nn.Linear(256, width), nn.Linear(width, 10)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, values):
        values = self.first(values)
        for layer in self.layers:
            values = values + layer(values).relu()
        return self.last(values)


def stack_of(depth, width=1024):
    return nn.Sequential(
        *(each for _ in range(depth) for each in (nn.Linear(width, width), nn.GELU()))
    )


def small_gpt2(n_embd):
    import transformers

    shape = {"n_layer": 2, "n_embd": n_embd, "n_head": 2, "attn_implementation": "eager"}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape)).eval()


def inputs(rows, width=256):
    return torch.zeros(rows, width).cuda()


def update(optimiser, loss):
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()


def kept_predictions():
    """All of it lies in one function, so Python frees the leak before the program's end."""
    model, data, predictions = stack_of(2).cuda(), inputs(256, 1024), []
    for _ in range(120):
        prediction = model(data)  # site: kept_predictions
        predictions.append(prediction.detach().cpu() if MENDED else prediction)


def logged_features():
    """A test follows the training, so the leak has stopped growing before the end."""
    global log
    model, log = stack_of(2).cuda(), []
    optimiser = torch.optim.SGD(model.parameters(), momentum=0.9)
    for _ in range(100):
        features = model(inputs(1024, 1024))  # site: logged_features
        update(optimiser, features.sum())
        log.append(features.detach().cpu() if MENDED else features.detach())
    with torch.no_grad():
        for _ in range(100):
            model(inputs(1024, 1024))


def summed_validation_loss():
    model = Residual().cuda()
    optimiser = torch.optim.Adam(model.parameters())
    for _ in range(2):
        for _ in range(30):
            update(optimiser, model(inputs(256)).square().mean())
        validate(model)


def validate(model):
    total = 0
    for _ in range(60):
        loss = model(inputs(256)).square().mean()  # site: summed_validation_loss
        total += loss.item() if MENDED else loss
    return total


def trainer_gathers_logits():
    import transformers

    global trainer
    texts = [{"input_ids": [1] * 64, "labels": [1] * 64}] * 24
    options = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "max_steps": 4}
    options |= {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "no", "report_to": []}
    trainer = transformers.Trainer(
        small_gpt2(n_embd=128),
        transformers.TrainingArguments(eval_accumulation_steps=1 if MENDED else None, **options),
        train_dataset=texts,
        eval_dataset=texts,
        compute_metrics=lambda _: {},
    )
    trainer.train()  # site: trainer_gathers_logits


def large_batch():
    """Each of its layers has the same stack, as the iterations of a loop would."""
    model = stack_of(24, 512).cuda()
    optimiser = torch.optim.Adam(model.parameters())
    rows = int(4096 / float(sys.argv[2])) if MENDED else 4096
    for _ in range(4):
        update(optimiser, model(inputs(rows, 512)).sum())  # site: large_batch


def large_model():
    model = stack_of(24).cuda()
    if MENDED:
        model[:-4].requires_grad_(False)
    optimiser = torch.optim.Adam(model.parameters())
    for _ in range(4):
        update(optimiser, model(inputs(64, 1024)).sum())


def optimiser_temporaries():
    model = stack_of(16).cuda()
    optimiser = torch.optim.Adam(model.parameters(), fused=MENDED or None)
    for _ in range(4):
        update(optimiser, model(inputs(16, 1024)).sum())


def large_weights():
    precision = torch.float16 if MENDED else torch.float32
    model = stack_of(20, 2048).to("cuda", precision)  # site: large_weights
    with torch.no_grad():
        for _ in range(10):
            model(inputs(16, 2048).to(precision))


def kept_models():
    global results
    results = []
    for _ in range(20):
        model = stack_of(4).cuda()  # site: kept_models
        optimiser = torch.optim.SGD(model.parameters())
        for _ in range(5):
            update(optimiser, model(inputs(64, 1024)).sum())
        results = [model] if MENDED else [*results, model]


def one_pass_with_gradients_on():
    """It never repeats a step, and its output keeps the whole graph to the end."""
    global output
    model = Residual(depth=40, width=512).cuda()
    rows = int(2048 / float(sys.argv[2])) if MENDED else 2048
    output = model(inputs(rows))  # site: one_pass_with_gradients_on


def pinned_segments():
    """A small tensor that lasts is cut from each large segment, which then can't go back."""

    def make(mebibytes):
        return torch.empty(mebibytes * MiB, dtype=torch.uint8, device="cuda")

    kept, passing = [], []
    for _ in range(8):
        make(44)
        kept.append(make(12))
        passing.append(make(32))
    passing.clear()
    make(160)


def session_cache():
    """A server that a signal ends. Its requests vary in length."""
    model, sessions = small_gpt2(n_embd=512).cuda(), {}
    with torch.inference_mode():
        for number in range(100):
            prompt = torch.zeros(1, 200 + number * 37 % 400, dtype=torch.long).cuda()
            cache = model(prompt, logits_to_keep=1).past_key_values
            model(prompt[:, -1:], past_key_values=cache)  # site: session_cache
            sessions[number % 15 if MENDED else number] = cache
    say_the_peak()
    os.kill(os.getpid(), signal.SIGTERM)
    signal.pause()


def hooked_activations():
    """A hook records a layer's output for debugging, in a short run."""
    global seen
    model, seen = Residual(depth=6).cuda(), []

    def record(_module, _inputs, output):
        seen.append(output.detach().cpu() if MENDED else output.detach())

    model.layers[3].register_forward_hook(record)
    optimiser = torch.optim.AdamW(model.parameters())
    for _ in range(30):
        update(optimiser, model(inputs(2048)).mean())  # site: hooked_activations


def one_backward_for_many_batches():
    """Gradient accumulation that sums the losses, where it should sum the gradients."""
    model = Residual().cuda()
    optimiser = torch.optim.SGD(model.parameters())
    for _ in range(5):
        total = 0
        for _ in range(16):
            loss = model(inputs(1024)).mean()  # site: one_backward_for_many_batches
            if MENDED:
                loss.backward()
            else:
                total = total + loss
        if not MENDED:
            total.backward()
        optimiser.step()
        optimiser.zero_grad()


def concatenated_embeddings():
    global bank
    model, bank = stack_of(2).cuda(), torch.empty(0, 1024, device="cpu" if MENDED else "cuda")
    with torch.no_grad():
        for _ in range(100):
            embeddings = model(inputs(512, 1024)).to(bank.device)
            bank = torch.cat([bank, embeddings])  # site: concatenated_embeddings


def transformer_on_preloaded_data():
    """Its data set is moved to the device piece by piece, which is no leak."""
    data = [inputs(64 * 128).view(64, 128, 256) for _ in range(12)]
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    model = nn.TransformerEncoder(layer, 6).cuda()
    optimiser = torch.optim.AdamW(model.parameters())
    rows = int(64 / float(sys.argv[2])) if MENDED else 64
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        for batch in data:
            update(optimiser, model(batch[:rows]).mean())  # site: transformer_on_preloaded_data


@atexit.register
def say_the_peak():
    print("peak", torch.cuda.max_memory_allocated(), flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
