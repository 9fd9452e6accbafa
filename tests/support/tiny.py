"""Checkpoints of tiny models, saved by transformers, and transformers' own answers for them."""

import json
from contextlib import ExitStack

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
)


def byte_tokenizer(more=()):
    """One token for each byte, so that most characters outside ASCII span several."""
    symbols = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *more]
    tokenizer = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", chat_template=CHAT_TEMPLATE
    )


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return folder


def edit_config(folder, without=(), **changes):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: config[key] for key in config if key not in without}))


def oracle_logits(model, tokens, **options):
    """[tokens, vocabulary]"""
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False, **options).logits[0].float()


def oracle_routing(model, tokens):
    """The logits, and the experts [tokens, MoE layers, top_k]."""
    chosen = []
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                note = module.register_forward_pre_hook(lambda _, given: chosen.append(given[1]))
                hooks.enter_context(note)
        return oracle_logits(model, tokens), torch.stack(chosen, dim=1)


def random_tokens(count, seed=0):
    return torch.randint(1, 257, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
