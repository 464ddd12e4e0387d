"""TRL: supervised fine-tuning of a small Llama."""

from common import TRAINER, language_model, sentences, tokenizer, training
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

with training() as trained:
    model, texts = language_model(), Dataset.from_dict({"text": sentences(480)})
    settings = SFTConfig(**TRAINER)
    SFTTrainer(model, settings, train_dataset=texts, processing_class=tokenizer()).train()
    trained.append(model)
