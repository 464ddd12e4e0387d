"""PEFT: LoRA under the Transformers Trainer, with gradient accumulation."""

from common import TRAINER, language_model, sentences, tokenizer, training
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

with training() as trained:
    words = tokenizer()
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
    model = get_peft_model(language_model(), lora)
    Trainer(
        model,
        TrainingArguments(**TRAINER, gradient_accumulation_steps=2),
        DataCollatorForLanguageModeling(words, mlm=False),
        [words(text, return_token_type_ids=False) for text in sentences(800)],
    ).train()
    trained.append(model)
