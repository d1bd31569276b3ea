"""A small random BERT as sentence-transformers saves one, and transformers' vectors for any such folder."""

import json
import string

import torch
import transformers

PIECES = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *string.ascii_letters,
    *(f"##{c}" for c in string.ascii_letters),
]


def write_bert(folder, pooling="mean_tokens", lowercase=True):
    """Heads of 24 values, which the kernels take only with padding."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "num_attention_heads": 4, "intermediate_size": 64, "num_hidden_layers": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(PIECES), max_position_embeddings=48, **sizes))
    for parameter in model.parameters():  # biases and norms too, or leaving one out would not show
        parameter.data += torch.randn_like(parameter) * 0.15
    model.save_pretrained(folder)
    vocab = {piece: token for token, piece in enumerate(PIECES)}
    transformers.BertTokenizer(vocab=vocab, do_lower_case=lowercase).save_pretrained(folder)
    (folder / "1_Pooling").mkdir()
    files = {
        "modules.json": [{"type": f"sentence_transformers.models.{kind}"} for kind in ("Transformer", "Pooling")],
        "1_Pooling/config.json": {"pooling_mode_max_tokens": False, f"pooling_mode_{pooling}": True},
        "sentence_bert_config.json": {"max_seq_length": 40},
    }
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value))
    return folder


def hidden_states(folder, texts, max_length):
    """For each text, its token ids and the last layer's rows."""
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModel.from_pretrained(folder),
    )
    inputs = [tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt") for text in texts]
    with torch.no_grad():
        return [(each["input_ids"][0].tolist(), model(**each).last_hidden_state[0].numpy()) for each in inputs]
