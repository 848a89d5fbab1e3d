"""Small configurations of models from the transformers package. No weights are loaded.

usage: model_jobs.py JOB STEPS   prints a trace: see tests/bench/use_traces.py
"""

import random
import sys

import torch
import transformers as models

from use_jobs import record, tokens, training, use_plain_attention

NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def build(kind, **options):
    return kind(kind.config_class(attn_implementation="eager", **options)).cuda()


def decoder(kind, layers, width, inner_width, heads, vocabulary, **options):
    options |= {"num_hidden_layers": layers, "hidden_size": width, "vocab_size": vocabulary}
    options |= {"intermediate_size": inner_width, "num_attention_heads": heads}
    return build(kind, use_cache=False, **options)


def on_text(model, shapes, **options):
    def loss(model, batch):
        return model(batch).logits.float().logsumexp(-1).mean()

    return training(model, shapes, loss=loss, **options)


def on_images(model, count, side, output):
    def loss(model, _):
        return model(torch.zeros(count, 3, side, side, device="cuda"))[output].mean()

    return training(model, [(1, 1)], loss=loss)


def inference(model, shape):
    model.half().requires_grad_(False)
    return lambda: model(tokens(*shape)).logits.argmax(-1)


def small_llama(layers):
    return decoder(models.LlamaForCausalLM, layers, 768, 2048, 12, 12000, num_key_value_heads=4)


def llama():
    return on_text(small_llama(8).bfloat16(), [(8, 256)], micro_batches=2, foreach=True)


def varying_llama():
    lengths = random.Random(2).choices(range(100, 220), k=100)
    return on_text(small_llama(5), [(8, length) for length in lengths])


def electra():
    return on_text(build(models.ElectraForMaskedLM, **NO_DROPOUT), [(24, 128)], foreach=True)


def qwen():
    model = decoder(models.Qwen2ForCausalLM, 12, 896, 4864, 14, 20000, num_key_value_heads=2)
    return inference(model, (6, 400))


def resnet():
    return on_images(build(models.ResNetModel, depths=[2, 2, 3, 2]), 12, 192, "pooler_output")


def mobilenet():
    return on_images(build(models.MobileNetV1Model, depth_multiplier=0.25), 4, 640, "pooler_output")


def regnet():
    return on_images(build(models.RegNetModel, depths=[1, 2, 3, 1]), 6, 320, "last_hidden_state")


def dinov2():
    return on_images(build(models.Dinov2Model, num_hidden_layers=5), 8, 224, "last_hidden_state")


def gemma():
    heads = {"num_key_value_heads": 5, "head_dim": 128}
    model = decoder(models.GemmaForCausalLM, 5, 640, 3200, 5, 24000, **heads)
    return on_text(model, [(7, 170)], foreach=True)


def roberta():
    model = build(models.RobertaForMaskedLM, num_hidden_layers=4, vocab_size=16000, **NO_DROPOUT)
    return on_text(model, [(12, 150)], micro_batches=2)


def bloom():
    sizes = {"n_layer": 7, "hidden_size": 512, "n_head": 8, "vocab_size": 14000}
    return on_text(build(models.BloomForCausalLM, use_cache=False, **sizes), [(11, 180)])


def mistral():
    model = decoder(models.MistralForCausalLM, 9, 1024, 3584, 8, 16000, num_key_value_heads=2)
    return inference(model, (9, 330))


if __name__ == "__main__":
    torch.set_num_threads(1)
    use_plain_attention()
    torch.backends.cudnn.enabled = False  # Its stand-in has no convolutions.
    record(globals()[sys.argv[1]], sys.argv[2])
