"""sentence-transformers: a small BERT with in-batch negatives."""

from common import TRAINER, sentences, tokenizer, training
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import BertConfig, BertModel

SIZES = {"hidden_size": 256, "intermediate_size": 768}

with training() as trained:
    BertModel(
        BertConfig(vocab_size=512, num_hidden_layers=3, num_attention_heads=4, **SIZES)
    ).save_pretrained("bert")
    tokenizer().save_pretrained("bert")
    model, anchors = SentenceTransformer("bert", device="cpu"), sentences(400)
    pairs = Dataset.from_dict({"anchor": anchors, "positive": [f"the {a}" for a in anchors]})
    settings = SentenceTransformerTrainingArguments(**TRAINER)
    loss = MultipleNegativesRankingLoss(model)
    SentenceTransformerTrainer(model, settings, train_dataset=pairs, loss=loss).train()
    trained.append(model)
