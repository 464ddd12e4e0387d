"""sentence-transformers: a small BERT with in-batch negatives."""

from common import TRAINER, sentences, tokenizer, training
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
    losses,
)
from transformers import BertConfig, BertModel

with training() as trained:
    BertModel(BertConfig(512, 256, 3, 4, 768)).save_pretrained("bert")
    tokenizer().save_pretrained("bert")
    model, anchors = SentenceTransformer("bert", device="cpu"), sentences(400)
    pairs = Dataset.from_dict({"anchor": anchors, "positive": [f"the {a}" for a in anchors]})
    settings = SentenceTransformerTrainingArguments(**TRAINER)
    loss = losses.MultipleNegativesRankingLoss(model)
    SentenceTransformerTrainer(model, settings, train_dataset=pairs, loss=loss).train()
    trained.append(model)
