"""A pretrained model whose attention runs in Ringfold, beside PyTorch's own `sdpa`."""

import ringfold
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Explain in one sentence why the sky is blue."]

tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
batch = tokenizer.apply_chat_template(
    chats, add_generation_prompt=True, padding=True, return_tensors="pt"
)


def answer(model, **keywords):
    tokens = model.generate(**batch, max_new_tokens=24, do_sample=False, **keywords)
    return tokenizer.batch_decode(tokens[:, batch.input_ids.shape[1] :], skip_special_tokens=True)


logits, answers = {}, {}
with ringfold.local(workers=3) as client, torch.no_grad():
    ringfold.transformers.register(client)
    for attention in "sdpa", "ringfold":
        model = AutoModelForCausalLM.from_pretrained(
            NAME, dtype=torch.float32, attn_implementation=attention
        )
        logits[attention] = model(**batch).logits[batch.attention_mask.bool()]
        answers[attention] = answer(model)

    # Now the keys and values stay on the workers, and each step sends only its new token.
    with ringfold.transformers.ContextCache(client) as cache:
        answers["ringfold, with its cache"] = answer(model, cache=cache)
        resident = len(client.contexts())

print(*answers["ringfold"], sep="\n")
print("the same text as sdpa:", all(text == answers["sdpa"] for text in answers.values()))
print("contexts that the cache kept in the service:", resident)
print(f"largest difference in a logit: {(logits['ringfold'] - logits['sdpa']).abs().max():.1e}")
